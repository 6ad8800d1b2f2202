"""The small operations of the layers: each a kernel where one applies, and else its formula."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from lengthwise.ops import precision
from lengthwise.ops.backends.dispatch import BackendName, runs_in_cpp, runs_in_fla
from lengthwise.ops.backends.native import copying_ops, layer_ops, matmul_ops
from lengthwise.ops.backends.triton import fla_layers
from lengthwise.ops.history import latest_tokens, over_history
from lengthwise.ops.packing import Layout
from lengthwise.ops.precision import widen


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, backend: BackendName | None) -> Tensor:
    """x weightᵀ + bias."""
    if runs_in_cpp(backend, x, weight, bias):
        return matmul_ops.linear(x, weight, bias)
    return F.linear(x, weight, bias)


def int8_linear(
    x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, backend: BackendName | None
) -> Tensor:
    """x (scales ⊙ codes)ᵀ + bias, for int8 codes with a scale for each row."""
    rows = x.shape[:-1].numel()
    plain = x.dtype == scales.dtype and not (x.requires_grad or torch.is_autocast_enabled("cpu"))
    if plain and runs_in_cpp(backend, x, scales, bias):
        if rows < matmul_ops.MANY_ROWS:
            return matmul_ops.project(x, codes, bias, scales)
        return matmul_ops.int8_matmul(x, codes, scales, bias)
    return linear(x, codes * scales[:, None], bias, backend)


def add_product(total: Tensor, a: Tensor, b: Tensor, backend: BackendName | None) -> None:
    """total += a b, for matrices and without a gradient. `total` may be of a wider dtype."""
    if total.dtype != a.dtype:
        total += a @ b
    elif runs_in_cpp(backend, total, a, b):
        matmul_ops.add_product(total, a, b)
    else:
        total.addmm_(a, b)


def rms_norm(
    x: Tensor, weight: Tensor | None, gate: Tensor | None, eps: float, backend: BackendName | None
) -> Tensor:
    """x / rms(x) · weight · silu(gate) over the last axis, computed in fp32 and typed like x."""
    if runs_in_cpp(backend, x, weight, gate):
        return layer_ops.Norm.call(x, weight, gate, 1 / x.shape[-1], eps)
    if runs_in_fla(backend, x):
        return fla_layers.rms_norm(x, weight, gate, eps)
    y = F.rms_norm(widen(x), x.shape[-1:], None if weight is None else widen(weight), eps)
    return (y if gate is None else y * F.silu(widen(gate))).to(x.dtype)


def unit(x: Tensor, backend: BackendName | None) -> Tensor:
    """Scale the last axis to length 1. The result is typed like x."""
    if runs_in_cpp(backend, x):
        return layer_ops.Norm.call(x, None, None, 1.0, precision.UNIT_EPS)
    if runs_in_fla(backend, x):
        return fla_layers.unit(x)
    return precision.unit(x).to(x.dtype)


def swiglu(gate: Tensor, up: Tensor, backend: BackendName | None) -> Tensor:
    if runs_in_cpp(backend, gate, up):
        return layer_ops.SwiGLU.call(gate, up)
    if runs_in_fla(backend, gate):
        return fla_layers.swiglu(gate, up)
    return F.silu(gate) * up


def rotate(x: Tensor, cos: Tensor, sin: Tensor, backend: BackendName | None) -> Tensor:
    """Turn channels i and i + half of x, [B, T, H, K], by constant angles, [B or 1, T, half]."""
    if runs_in_cpp(backend, x, cos, sin):
        return layer_ops.Rotation.call(x, cos, sin)
    half = cos.shape[-1]
    cos, sin = torch.cat([cos, cos], -1)[:, :, None], torch.cat([-sin, sin], -1)[:, :, None]
    wide = widen(x[..., : 2 * half])
    turned = torch.addcmul(wide * cos, wide.roll(half, -1), sin).to(x.dtype)
    return turned if x.shape[-1] == 2 * half else torch.cat([turned, x[..., 2 * half :]], -1)


def suffix_match(x: Tensor, gain: Tensor, backend: BackendName | None) -> Tensor:
    """Σ_d gain_d ⊙ roll(xₜ₋d, d), for x, [B, taps − 1 + T, H, K], at its last T tokens."""
    if runs_in_cpp(backend, x, gain):
        return copying_ops.SuffixMatch.call(x, gain)
    taps, _, size = gain.shape
    length = x.shape[1] - taps + 1
    wrapped = torch.cat([x, x[..., :taps]], -1)
    u = x[:, -length:] * gain[0]
    for d in range(1, taps):
        first = taps - 1 - d
        u = torch.addcmul(u, wrapped[:, first : first + length, :, d : d + size], gain[d])
    return u


def short_convolution(
    x: Tensor,
    history: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    layout: Layout,
    backend: BackendName | None,
) -> tuple[Tensor, Tensor]:
    """SiLU of a depthwise convolution of x, [B, T, C], and each sequence's new history."""
    if runs_in_cpp(backend, x, history, weight, bias):
        return layer_ops.Convolution.call(x, history, weight, bias, *layout)
    past = weight.shape[2] - 1
    if history is None and layout.mask is None and runs_in_fla(backend, x):
        y = fla_layers.convolution(x, weight, bias, layout.cu_seqlens)
        return y, latest_tokens(x, past, layout.cu_seqlens)
    return over_history(partial(_slide, weight=weight, bias=bias), x, history, past, layout)


def _slide(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # As an image of height 1 the rows are already channels-last, so nothing is transposed.
    image, kernel = rows.mT.unsqueeze(2), weight.unsqueeze(2)
    return F.silu(F.conv2d(image, kernel, bias, groups=len(kernel)).squeeze(2).mT)


def cross_entropy(
    logits: Tensor,
    targets: Tensor,
    shares: Tensor,
    differentiate: bool,
    backend: BackendName | None,
) -> Tensor:
    """Each row's nats. With `differentiate`, the logits become the gradient of Σ shares · nats."""
    if runs_in_cpp(backend, logits):
        return layer_ops.cross_entropy(logits, targets, shares, differentiate)
    log_p = widen(logits).log_softmax(-1)
    wanted = targets[:, None]
    nats = -log_p.gather(1, wanted)[:, 0]
    if differentiate:
        errors = log_p.exp_().scatter_add_(1, wanted, -torch.ones_like(log_p[:, :1]))
        logits.copy_(errors.mul_(shares[:, None]))
    return nats
