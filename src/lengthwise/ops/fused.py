"""The small operations of the layers: each one pass of C++ on a CPU, and its formula elsewhere."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lengthwise.ops import precision
from lengthwise.ops.backends import BackendName, runs_eagerly_native
from lengthwise.ops.native import layer_ops
from lengthwise.ops.precision import widen


def rms_norm(
    x: Tensor, weight: Tensor | None, gate: Tensor | None, eps: float, backend: BackendName | None
) -> Tensor:
    """x / rms(x) · weight · silu(gate) over the last axis, computed in fp32 and typed like x."""
    if runs_eagerly_native(backend, x, weight, gate):
        normed: Tensor = layer_ops.Norm.call(x, weight, gate, 1 / x.shape[-1], eps)
        return normed
    y = F.rms_norm(widen(x), x.shape[-1:], None if weight is None else widen(weight), eps)
    return (y if gate is None else y * F.silu(widen(gate))).to(x.dtype)


def unit(x: Tensor, backend: BackendName | None) -> Tensor:
    """Scale the last axis to length 1. The result is typed like x."""
    if runs_eagerly_native(backend, x):
        y: Tensor = layer_ops.Norm.call(x, None, None, 1.0, precision.UNIT_EPS)
        return y
    return precision.unit(x).to(x.dtype)


def swiglu(gate: Tensor, up: Tensor, backend: BackendName | None) -> Tensor:
    if runs_eagerly_native(backend, gate, up):
        y: Tensor = layer_ops.SwiGLU.call(gate, up)
        return y
    return F.silu(gate) * up


def cross_entropy(
    logits: Tensor,
    targets: Tensor,
    shares: Tensor,
    differentiate: bool,
    backend: BackendName | None,
) -> Tensor:
    """Each row's nats. With `differentiate`, the logits become the gradient of Σ shares · nats."""
    if runs_eagerly_native(backend, logits):
        return layer_ops.cross_entropy(logits, targets, shares, differentiate)
    log_p, wanted = widen(logits).log_softmax(-1), targets[:, None]
    nats = -log_p.gather(1, wanted)[:, 0]
    if differentiate:
        errors = log_p.exp_().scatter_add_(1, wanted, -torch.ones_like(log_p[:, :1]))
        logits.copy_(errors.mul_(shares[:, None]))
    return nats
