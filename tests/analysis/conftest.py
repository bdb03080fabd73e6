import pytest

import raybench as rb


@pytest.fixture
def lake(tmp_path):
    return rb.Lake(tmp_path / "lake")
