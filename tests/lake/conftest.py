import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

import raybench as rb
from raybench.cli.main import main

FORMAT_1 = Path(__file__).parent / "format_1"


@pytest.fixture
def lake(tmp_path):
    return rb.Lake(tmp_path / "lake")


@pytest.fixture(scope="session")
def swept():
    """A lake that three real sweeps made. Read only."""
    return rb.Lake(FORMAT_1)


@pytest.fixture
def swept_copy(tmp_path):
    return rb.Lake(shutil.copytree(FORMAT_1, tmp_path / "copy"))


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs a command in an empty folder, and checks its exit code."""
    monkeypatch.chdir(tmp_path)

    def run(*words, lake=FORMAT_1, exit_code=0):
        location = lake.location if isinstance(lake, rb.Lake) else str(lake)
        result = CliRunner().invoke(main, [*map(str, words), "--lake", location], catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result

    return run
