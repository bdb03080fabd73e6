import textwrap
from pathlib import Path

import pytest


@pytest.fixture
def save(tmp_path, monkeypatch):
    """Work in an empty folder, and save files in it."""
    monkeypatch.chdir(tmp_path)

    def save(name, text):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(textwrap.dedent(text))
        return name

    return save
