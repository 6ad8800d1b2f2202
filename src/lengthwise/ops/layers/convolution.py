"""The short causal convolution."""

from functools import partial

import torch.nn.functional as F
from torch import Tensor

from lengthwise.ops.backends.dispatch import BackendName, fused_layers, layer_kernels
from lengthwise.ops.history import latest_tokens, over_history
from lengthwise.ops.packing import Layout


def short_convolution(
    x: Tensor,
    history: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    layout: Layout,
    backend: BackendName | None,
) -> tuple[Tensor, Tensor]:
    """SiLU of a depthwise convolution of x, [B, T, C], and each sequence's new history."""
    if kernels := layer_kernels(backend, x, history, weight, bias):
        return kernels.convolution(x, history, weight, bias, layout)
    if history is None and layout.mask is None and (fused := fused_layers(backend, x)):
        y = fused.convolution(x, weight, bias, layout.cu_seqlens)
        return y, latest_tokens(x, weight.shape[2] - 1, layout.cu_seqlens)
    return over_history(
        partial(_slide, weight=weight, bias=bias), x, history, weight.shape[2] - 1, layout
    )


def _slide(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # As an image of height 1 the rows are already channels-last, so nothing is transposed.
    image, kernel = rows.mT.unsqueeze(2), weight.unsqueeze(2)
    return F.silu(F.conv2d(image, kernel, bias, groups=len(kernel)).squeeze(2).mT)
