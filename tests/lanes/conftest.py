import pytest
import torch

from raybench.lanes.kernels.library import library


@pytest.fixture(params=["native", "batched"])
def kernel(request):
    if request.param == "native" and library() is None:
        pytest.skip("there is no C compiler")
    return request.param


@pytest.fixture(autouse=True)
def seeded_on_one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(before)
