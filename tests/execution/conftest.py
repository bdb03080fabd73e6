import sys
from pathlib import Path

import pytest
from execution.kit import Kit

from raybench import c_compiler
from raybench.execution import gpus
from raybench.execution.sandbox.fork_server import ForkServer


@pytest.fixture(scope="module")
def server():
    with ForkServer() as server:
        yield server


@pytest.fixture(scope="module")
def kit(server):
    return Kit(server)


@pytest.fixture(scope="session")
def libcuda(tmp_path_factory):
    if not c_compiler.command() or sys.platform != "linux":
        pytest.skip("needs Linux and a C compiler")
    folder = tmp_path_factory.mktemp("driver")
    c_compiler.build(Path(__file__).with_name("mock_libcuda.c"), folder / "libcuda.so.1")
    return folder


@pytest.fixture
def nvidia(libcuda, monkeypatch):
    """Installs a mock of NVIDIA's driver, for this process's probe and for new processes."""

    def install(*cards, version=13000, status=0):
        monkeypatch.setenv("LD_LIBRARY_PATH", str(libcuda), prepend=":")
        monkeypatch.setenv("MOCK_CUDA", " ".join(map(str, (status, version, *cards))))
        forget()

    def forget():
        gpus.nvidia_driver.cache_clear()
        gpus.obstacle_to_torch.cache_clear()

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    forget()
    yield install
    forget()
