"""The `native` backend: the C++ kernels, registered as torch operators."""

from lengthwise.ops.native.curvature_ops import ccq, ccq_step
from lengthwise.ops.native.recurrence_ops import recurrence, recurrence_step

__all__ = ["ccq", "ccq_step", "recurrence", "recurrence_step"]
