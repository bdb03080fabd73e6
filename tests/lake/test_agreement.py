"""Processes that share a lake agree on one value, however their steps interleave and whichever die."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from raybench.lake import Lake, agreement
from raybench.lake.agreement import agree


class Killed(Exception):
    pass


class Unsteady(Lake):
    """A lake whose user dawdles around each operation, and may die after a write."""

    def __init__(self, location, seed, mortality):
        super().__init__(location)
        self.random, self.mortality = random.Random(seed), mortality

    def dawdle(self):
        threading.Event().wait(self.random.choice([0, 0, 0.001, 0.004]))

    def put_file(self, relative_path, content):
        self.dawdle()
        super().put_file(relative_path, content)
        if self.random.random() < self.mortality:
            raise Killed

    def file_names(self, folder):
        self.dawdle()
        names = super().file_names(folder)
        self.dawdle()
        return names


@pytest.mark.parametrize("mortality", [0, 0.3])
def test_all_get_the_same_proposal(tmp_path, monkeypatch, mortality):
    monkeypatch.setattr(agreement, "PAUSE_SECONDS", 0.001)
    proposals, winners = [b"a", b"b", b"c", b"d"], set()
    for case in range(30):

        def propose(proposal, case=case):
            try:
                return agree(Unsteady(tmp_path, f"{case}{proposal}", mortality), f"topic/{case}", proposal)
            except Killed:
                return None

        with ThreadPoolExecutor(len(proposals)) as pool:
            answers = set(pool.map(propose, proposals)) - {None}
        answers |= {agree(Lake(tmp_path), f"topic/{case}", late) for late in (None, b"late")}
        assert len(answers) == 1 and answers < set(proposals)
        winners |= answers
    assert len(winners) > 1


def test_nothing_is_agreed_until_something_is_proposed(tmp_path):
    assert agree(Lake(tmp_path), "topic", None) is None
    assert agree(Lake(tmp_path), "topic", b"first") == b"first"
