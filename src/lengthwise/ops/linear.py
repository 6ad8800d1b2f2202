"""x weightᵀ + bias, by the fastest route that this processor has for the number of rows."""

import math
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

from lengthwise.ops.backends import BackendName, runs_eagerly_native
from lengthwise.ops.native import layer_ops

FEW_ROWS = 16  # Up to here, reading the weights takes longer than multiplying by them.
MANY_ROWS = 128


@cache
def blas_is_slow() -> bool:
    """MKL leaves AVX-512 unused on AMD's processors, and oneDNN does not."""
    found: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    amd = str(found.get("cpu_name")).startswith("AMD") and bool(found.get("avx512_f"))
    return amd and torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()


def is_decoding(x: Tensor) -> bool:
    """Whether x, [B, T, D], is one token for each of a few rows, and needs no gradient."""
    return (
        x.ndim == 3 and x.shape[1] == 1 and x.shape[0] <= FEW_ROWS and not torch.is_grad_enabled()
    )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, backend: BackendName | None) -> Tensor:
    if not torch.compiler.is_compiling() and x.shape[-1:] == weight.shape[1:]:
        if is_decoding(x) and _ours(x, weight, bias, backend) and weight.is_contiguous():
            return layer_ops.project(x, weight, bias)
        if _on_onednn(x, weight, bias, backend):
            y = F.conv2d(_image(x), weight[:, :, None, None], bias)
            return y.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)
    return F.linear(x, weight, bias)


def input_gradient(dy: Tensor, weight: Tensor, backend: BackendName | None) -> Tensor:
    """dy weight, for dy of [rows, outputs]."""
    return linear(dy, weight.T, None, backend)


def add_weight_gradient(total: Tensor, dy: Tensor, x: Tensor, backend: BackendName | None) -> None:
    """total += dyᵀ x, for matrices."""
    if _on_onednn(x, dy, None, backend):
        shape = (*total.shape, 1, 1)
        total += conv2d_weight(_image(x), shape, _image(dy)).flatten(1)
    elif total.dtype == x.dtype:
        total.addmm_(dy.T, x)
    else:
        total += dy.T @ x


def _ours(x: Tensor, weight: Tensor, bias: Tensor | None, backend: BackendName | None) -> bool:
    same = x.dtype == weight.dtype and not torch.is_autocast_enabled("cpu")
    return same and runs_eagerly_native(backend, x, weight, bias)


def _on_onednn(x: Tensor, weight: Tensor, bias: Tensor | None, backend: BackendName | None) -> bool:
    if torch.compiler.is_compiling() or not blas_is_slow() or x.dtype != torch.float32:
        return False
    return math.prod(x.shape[:-1]) >= MANY_ROWS and _ours(x, weight, bias, backend)


def _image(x: Tensor) -> Tensor:
    """Rows as the pixels of a channels-last image: a 1 × 1 convolution is torch's way to oneDNN."""
    return x.reshape(1, 1, -1, x.shape[-1]).permute(0, 3, 1, 2)
