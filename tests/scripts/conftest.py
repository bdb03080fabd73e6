import pytest
from scripts.projects import Project

from raybench.execution.local import LocalExecutor


class Shared(LocalExecutor):
    """Stays open from one sweep to the next."""

    def close(self):
        pass


@pytest.fixture(scope="session")
def executor():
    yield (executor := Shared())
    LocalExecutor.close(executor)


@pytest.fixture
def project(tmp_path, monkeypatch, executor):
    (root := tmp_path / "project").mkdir()
    executor.fork_server()
    monkeypatch.chdir(root)
    return Project(root, executor)
