"""Linear-attention operations: one function each, with their backends behind them."""

from lengthwise.ops.curvature import ccq, ccq_step
from lengthwise.ops.moments import KeyMoments
from lengthwise.ops.recurrence import gated_delta_rule, gated_delta_rule_step, gla, gla_step

__all__ = [
    "KeyMoments",
    "ccq",
    "ccq_step",
    "gated_delta_rule",
    "gated_delta_rule_step",
    "gla",
    "gla_step",
]
