"""How torch's common operations are written in a few primitives. A missing rule costs speed, nothing else."""

from raybench.lanes.rules import convolution, layers, movement, pointwise, reductions
from raybench.lanes.rules.registry import RULES, aten, lower

__all__ = ["RULES", "aten", "convolution", "layers", "lower", "movement", "pointwise", "reductions"]
