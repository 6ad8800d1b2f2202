"""Mamba2's learned decay, which Gated DeltaNet shares: g = −exp(A_log) · softplus(a + dt_bias)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lengthwise.ops.precision import widen

# Rounding them to bf16 would change how long the memory lasts, and so would weight decay.
DECAY_PARAMETERS = ("A_log", "dt_bias")


def exempt_from_weight_decay(module: nn.Module) -> None:
    """Sets the mark that trainers for Mamba and FLA look for."""
    for name, parameter in module.named_parameters():
        if name.endswith(DECAY_PARAMETERS):
            vars(parameter)["_no_weight_decay"] = True


def log_decay(a: Tensor, A_log: Tensor, dt_bias: Tensor) -> Tensor:
    return -widen(A_log).exp() * F.softplus(widen(a) + dt_bias)


@torch.no_grad()
def reset_decay(A_log: Tensor, dt_bias: Tensor, *, lowest_rate: float) -> None:
    """Rates uniform up to 16, and steps log-uniform from 0.001 to 0.1. Drawn in fp32."""
    rate, log_step = (torch.empty_like(x, dtype=torch.float32) for x in (A_log, dt_bias))
    A_log.copy_(rate.uniform_(lowest_rate, 16).log())
    step = log_step.uniform_(math.log(1e-3), math.log(1e-1)).exp()
    dt_bias.copy_(step.expm1().log())  # the inverse of softplus
