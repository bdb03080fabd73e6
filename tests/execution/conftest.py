import pytest
from execution.kit import Kit

from raybench.execution.nursery import Nursery


@pytest.fixture(scope="module")
def nursery():
    with Nursery() as nursery:
        yield nursery


@pytest.fixture(scope="module")
def kit(nursery):
    return Kit(nursery)
