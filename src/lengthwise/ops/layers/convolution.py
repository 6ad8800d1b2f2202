"""The short causal convolution."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lengthwise.ops.backends.dispatch import BackendName, layer_kernels
from lengthwise.ops.packing import Layout, count_sequences, real_lengths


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
    channels, _, width = weight.shape
    if history is None:
        history = x.new_zeros(count_sequences(x, layout.cu_seqlens), width - 1, channels)
    history = history.to(x.dtype)
    if layout.mask is None and layout.cu_seqlens is None:
        rows = torch.cat([history, x], 1)
        return _slide(rows, weight, bias), rows[:, x.shape[1] :].clone()
    stream, tokens, latest = _compact(x, history, layout)
    y = _slide(stream[None], weight, bias)[0].index_select(0, tokens - (width - 1))
    return y.view(x.shape), stream[latest]


def _slide(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # As an image of height 1 the rows are already channels-last, so nothing is transposed.
    image, kernel = rows.mT.unsqueeze(2), weight.unsqueeze(2)
    return F.silu(F.conv2d(image, kernel, bias, groups=len(kernel)).squeeze(2).mT)


def _compact(x: Tensor, history: Tensor, layout: Layout) -> tuple[Tensor, Tensor, Tensor]:
    """Lay out each sequence's history and then its real tokens in one stream.

    Returns the stream, the row of each token in it, and the rows of the new histories.
    """
    (batch, length, channels), (sequences, past, _) = x.shape, history.shape
    flat = torch.arange(batch * length, device=x.device)
    if layout.cu_seqlens is None:
        sequence = flat // length
    else:
        sequence = torch.bucketize(flat, layout.cu_seqlens[1:].to(flat), right=True)
    real = torch.ones_like(flat, dtype=torch.bool) if layout.mask is None else layout.mask.flatten()
    spare = batch * length + sequences * past  # masked tokens go here, after all that is read
    tokens = torch.where(real, real.cumsum(0) - 1 + (sequence + 1) * past, spare)

    lengths = real_lengths(x, layout.mask, layout.cu_seqlens)
    latest = ((lengths + past).cumsum(0) - past)[:, None] + torch.arange(past, device=x.device)
    stream = x.new_zeros(spare + 1, channels)
    stream.index_add_(0, (latest - lengths[:, None]).flatten(), history.flatten(0, 1))
    return stream.index_add_(0, tokens, x.flatten(0, 1)), tokens, latest
