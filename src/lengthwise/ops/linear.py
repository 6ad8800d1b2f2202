"""x weightᵀ + bias and its gradients, by the fastest route that this processor has."""

import math
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from lengthwise.ops.backends import BackendName, runs_eagerly_native
from lengthwise.ops.native import matmul_ops

FEW_ROWS = 16  # Up to here, reading the weights takes longer than multiplying by them.
# The BLAS keeps the products that have a shorter side, or fewer multiplications, than these.
THINNEST, SMALLEST = 32, 2**25


@cache
def blas_is_slow() -> bool:
    """MKL is tuned for Intel's processors. On AMD's, our own product is faster."""
    found: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    amd = str(found.get("cpu_name")).startswith("AMD") and bool(found.get("avx2"))
    return amd and bool(torch.backends.mkl.is_available())


def is_decoding(x: Tensor) -> bool:
    """Whether x, [B, T, D], is one token for each of a few rows, and needs no gradient."""
    return x.ndim == 3 and x.shape[1] == 1 and len(x) <= FEW_ROWS and not torch.is_grad_enabled()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, backend: BackendName | None) -> Tensor:
    if _native(x, weight, bias, backend) and weight.ndim == 2 and x.shape[-1:] == weight.shape[1:]:
        if is_decoding(x) and weight.is_contiguous():
            return matmul_ops.project(x, weight, bias)
        if _worth_it(x, math.prod(x.shape[:-1]), *weight.shape):
            y: Tensor = matmul_ops.Linear.call(x, weight, bias)
            return y
    return F.linear(x, weight, bias)


def add_product(total: Tensor, a: Tensor, b: Tensor, backend: BackendName | None) -> None:
    """total += a b, for matrices and without a gradient. `total` may be of a wider dtype."""
    if total.dtype != a.dtype:
        total += a @ b
    elif _native(a, b, total, backend) and total.is_contiguous() and _worth_it(a, len(a), *b.shape):
        matmul_ops.multiply(total, a, b, add=True)
    else:
        total.addmm_(a, b)


def _native(a: Tensor, b: Tensor, other: Tensor | None, backend: BackendName | None) -> bool:
    if not runs_eagerly_native(backend, a, b, other):
        return False
    return a.dtype == b.dtype and not torch.is_autocast_enabled("cpu")


def _worth_it(x: Tensor, *sizes: int) -> bool:
    large = min(sizes) >= THINNEST and math.prod(sizes) >= SMALLEST
    return large and x.dtype == torch.float32 and blas_is_slow()
