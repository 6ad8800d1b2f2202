"""The four functions of a backend."""

from lengthwise.ops.backends.triton.ccq_launches import ccq
from lengthwise.ops.backends.triton.fla_adapter import recurrence
from lengthwise.ops.backends.triton.steps import ccq_step, recurrence_step

__all__ = ["ccq", "ccq_step", "recurrence", "recurrence_step"]
