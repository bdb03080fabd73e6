"""Lets processes that share a lake agree on one value, with no lock, so that any of them may be killed.

This is Aspnes's lean consensus, for any number of values. A process goes through numbered rounds, and in each
it leaves a file that names its value, after adopting a value that got there first. A value that was alone in
the round before has won: whoever comes later finds it a round ahead, and adopts it. All that this needs of a
file system or an object store is that a listing shows the files that were finished before it began.
"""

import hashlib
import itertools
import random
import re
import time
from collections import defaultdict

from raybench.lake.lake import Lake

_MARK = re.compile(r"(\d+)\.([0-9a-f]{24})")
PAUSE_SECONDS = 0.05


def agree(lake: Lake, topic: str, proposal: bytes | None) -> bytes | None:
    """Return the one proposal that everybody gets for `topic`, which names a folder of the lake.

    With no proposal, finish the agreement that others began, or return None if there is none.
    """
    marks = _marks(lake, topic)
    if not marks[1] and proposal is None:
        return None
    value = hashlib.sha256(proposal or b"").hexdigest()[:24]
    for number in itertools.count(1):
        value = min(marks[number], default=value)
        if value not in marks[number]:
            lake.put_file(f"{topic}/{number}.{value}", proposal if number == 1 and proposal else b"")
        marks = _marks(lake, topic)
        if marks[number - 1] == {value}:
            break
        if len(marks[number]) > 1:
            time.sleep(random.SystemRandom().uniform(0, PAUSE_SECONDS))
    return lake.read_file(f"{topic}/1.{value}")


def _marks(lake: Lake, topic: str) -> defaultdict[int, set[str]]:
    """Return the values that have reached each round."""
    marks = defaultdict(set)
    for found in filter(None, map(_MARK.fullmatch, lake.file_names(topic))):
        marks[int(found[1])].add(found[2])
    return marks
