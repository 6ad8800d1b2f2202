"""Linear-attention operations: one function each, with their backends behind them."""

from lengthwise.ops.ccq import ccq, ccq_step
from lengthwise.ops.delta_rule import gated_delta_rule, gated_delta_rule_step
from lengthwise.ops.gla import gla, gla_step
from lengthwise.ops.moments import KeyMoments

__all__ = [
    "KeyMoments",
    "ccq",
    "ccq_step",
    "gated_delta_rule",
    "gated_delta_rule_step",
    "gla",
    "gla_step",
]
