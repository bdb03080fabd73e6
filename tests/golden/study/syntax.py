"""Syntax whose tree differs between versions of Python."""
# ruff: noqa: E501, F541, UP025

import contextlib

import raybench as rb

WIDTH: int = 8
NOTHING = None


class Varied(rb.Intervention):
    space = {"alpha": [0.1, 1.0]}

    async def _never(self, /, *items, key=None, other, **rest) -> list[int]:
        async with self as (first, *_), contextlib.nullcontext():
            return [item async for item in first if item is not None]

    def _texts(self, x):
        return f"", f"{x}", f"a{x!r:>{WIDTH}}b" "c", f"{x:{WIDTH}}{x:.3f}{x=}", f"{x:}", u"é\n", b"\0", ..., 1j  # fmt: skip

    def loss(self, run, batch):
        match batch:
            case (None | True, *rest) if size := len(rest):
                del size
            case {"x": [], **others}:
                assert others, "empty"
            case rb.Batch(x=_):
                pass
        try:
            scale = (lambda: {1: 2}[1:, ::2])()
        except* TypeError:
            scale = 1
        return scale * super().loss(run, batch)
