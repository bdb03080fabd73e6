import weakref

import pytest

from raybench.training.data_cache import MOST_BYTES, SMALL_BYTES, DataCache


class Drawn:
    def __init__(self):
        self.cycle = self


@pytest.mark.parametrize(("size", "kept"), [(MOST_BYTES // 2, 2), (MOST_BYTES * 9, 1)])
def test_large_data_is_freed_before_more_is_drawn_and_the_latest_is_kept(size, kept):
    alive, most = weakref.WeakSet(), []

    def draw(seed):
        alive.add(data := Drawn())
        most.append(len(alive))
        return data

    cache = DataCache(draw, lambda data: size)
    for seed in (0, 0, 1, 2, 3, 3):
        cache(seed)
    assert (len(most), max(most)) == (4, kept)


@pytest.mark.parametrize(
    ("size", "seeds", "draws"), [(1000, 64, 64), (1000, 65, 130), (SMALL_BYTES // 2, 5, 10)]
)
def test_small_data_is_kept_for_more_seeds(size, seeds, draws):
    drawn = []
    cache = DataCache(drawn.append, lambda data: size)
    for seed in [*range(seeds)] * 2:
        cache(seed)
    assert len(drawn) == draws
