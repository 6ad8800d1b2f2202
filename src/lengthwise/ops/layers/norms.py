"""Norms over the last axis."""

import torch.nn.functional as F
from torch import Tensor

from lengthwise.ops import precision
from lengthwise.ops.backends.dispatch import BackendName, fused_layers, layer_kernels
from lengthwise.ops.precision import widen


def rms_norm(
    x: Tensor, weight: Tensor | None, gate: Tensor | None, eps: float, backend: BackendName | None
) -> Tensor:
    """x / rms(x) · weight · silu(gate) over the last axis, computed in fp32 and typed like x."""
    if kernels := layer_kernels(backend, x, weight, gate):
        return kernels.norm(x, weight, gate, 1 / x.shape[-1], eps)
    if fused := fused_layers(backend, x):
        return fused.rms_norm(x, weight, gate, eps)
    y = F.rms_norm(widen(x), x.shape[-1:], None if weight is None else widen(weight), eps)
    return (y if gate is None else y * F.silu(widen(gate))).to(x.dtype)


def unit(x: Tensor, backend: BackendName | None) -> Tensor:
    """Scale the last axis to length 1. The result is typed like x."""
    if kernels := layer_kernels(backend, x):
        return kernels.norm(x, None, None, 1.0, precision.UNIT_EPS)
    if fused := fused_layers(backend, x):
        return fused.unit(x)
    return precision.unit(x).to(x.dtype)
