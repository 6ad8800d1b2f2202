"""The precision that the ops compute in, whatever their inputs' dtype or the autocast mode."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

UNIT_EPS = 1e-6


def state_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def widen(x: Tensor) -> Tensor:
    return x.to(state_dtype(x.dtype))


def no_autocast(x: Tensor) -> AbstractContextManager[object]:
    kind = x.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.autocast(kind, enabled=False)
    return nullcontext()


def unit(x: Tensor) -> Tensor:
    """Scale the last axis to length 1, in the state's precision."""
    x = widen(x)
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + UNIT_EPS)
