"""Rules write torch's common operations in terms of a few primitives. A missing rule only costs speed."""

from raybench.lanes.compile.rules import convolution, layers, movement, pointwise, reductions
from raybench.lanes.compile.rules.registry import RULES, aten, lower

__all__ = ["RULES", "aten", "convolution", "layers", "lower", "movement", "pointwise", "reductions"]
