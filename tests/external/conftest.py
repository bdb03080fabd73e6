import pytest
from click.testing import CliRunner

import raybench as rb
from raybench.cli.main import main


@pytest.fixture
def lake(tmp_path):
    return rb.Lake(tmp_path / "lake")


@pytest.fixture
def raybench():
    def run(*arguments, **options):
        return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)

    return run
