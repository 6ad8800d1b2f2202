"""Operations on each token and the few real ones before it, under masks and packing."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from lengthwise.ops.packing import Layout, count_sequences, keep, on_device, real_lengths


def over_history(
    slide: Callable[[Tensor], Tensor], x: Tensor, history: Tensor | None, past: int, layout: Layout
) -> tuple[Tensor, Tensor]:
    """Run `slide` over x, [B, T, C], and return its output with each sequence's new history.

    `slide` maps sequences of `past` + T tokens to an output for each of the last T. A history,
    [N, past, C], contains the latest real tokens, oldest first. None is zeros.
    """
    if history is None:
        history = x.new_zeros(count_sequences(x, layout.cu_seqlens), past, x.shape[2])
    history = history.to(x.dtype)
    if layout.mask is None and layout.cu_seqlens is None:
        joined = torch.cat([history, x], 1)
        return slide(joined), joined[:, x.shape[1] :].clone()
    stream, tokens, latest = _compact(x, history, layout)
    y = slide(stream[None])[0].index_select(0, tokens - past)
    return y.unflatten(0, x.shape[:2]), stream[latest]


def latest_tokens(x: Tensor, past: int, cu_seqlens: Tensor | None) -> Tensor:
    """The new histories of sequences that start afresh and have no pads."""
    if cu_seqlens is None:
        return F.pad(x[:, max(0, x.shape[1] - past) :], (0, 0, max(0, past - x.shape[1]), 0))
    offsets = on_device(cu_seqlens, x.device)
    index = offsets[1:, None] + torch.arange(-past, 0, device=x.device)
    return keep(x[0, index.clamp(min=0)], index >= offsets[:-1, None])


def _compact(x: Tensor, history: Tensor, layout: Layout) -> tuple[Tensor, Tensor, Tensor]:
    """Lay out each sequence's history and then its real tokens in one stream.

    Returns the stream, the index of each token in it, and those of the new histories.
    """
    batch, length, channels = x.shape
    sequences, past, _ = history.shape
    flat = torch.arange(batch * length, device=x.device)
    if layout.cu_seqlens is None:
        sequence = flat // length
    else:
        sequence = torch.bucketize(flat, on_device(layout.cu_seqlens, x.device)[1:], right=True)
    real = torch.ones_like(flat, dtype=torch.bool) if layout.mask is None else layout.mask.flatten()
    spare = batch * length + sequences * past  # masked tokens go here, after all that is read
    tokens = torch.where(real, real.cumsum(0) - 1 + (sequence + 1) * past, spare)

    lengths = real_lengths(x, layout.mask, layout.cu_seqlens)
    latest = ((lengths + past).cumsum(0) - past)[:, None] + torch.arange(past, device=x.device)
    stream = x.new_zeros(spare + 1, channels)
    stream.index_add_(0, (latest - lengths[:, None]).flatten(), history.flatten(0, 1))
    return stream.index_add_(0, tokens, x.flatten(0, 1)), tokens, latest
