import contextlib
import os

import pytest
from hypothesis import settings
from sample_text import write_sample_text

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_environment(tmp_path_factory):
    """Tests see no cache, lake or cluster of whoever runs them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.setenv("BYTE_GPT_TEXT", write_sample_text(tmp_path_factory.mktemp("text")))
        for name in ("RAYBENCH_LAKE", "RAY_ADDRESS"):
            if name in os.environ:
                patch.delenv(name)
        yield


def _staying_in_place():
    """Loading a plug-in in the test's own process changes its folder, which later tests must not inherit."""
    with contextlib.chdir(os.getcwd()):
        yield


same_folder_after_a_test = pytest.fixture(autouse=True)(_staying_in_place)
same_folder_after_a_file = pytest.fixture(autouse=True, scope="module")(_staying_in_place)
