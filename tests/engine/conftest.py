import textwrap

import pytest


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Work in an empty folder, and save Python files in it."""
    monkeypatch.chdir(tmp_path)

    def write(name, body, header="import torch\nimport raybench as rb\n"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(header + textwrap.dedent(body))
        return name

    return write
