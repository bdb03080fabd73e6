import pytest
from execution.kit import Kit

from raybench.execution.sandbox.fork_server import ForkServer


@pytest.fixture(scope="module")
def server():
    with ForkServer() as server:
        yield server


@pytest.fixture(scope="module")
def kit(server):
    return Kit(server)
