"""The four functions of a backend."""

from lengthwise.ops.triton.curvature import ccq
from lengthwise.ops.triton.fla_adapter import recurrence
from lengthwise.ops.triton.steps import ccq_step, recurrence_step

__all__ = ["ccq", "ccq_step", "recurrence", "recurrence_step"]
