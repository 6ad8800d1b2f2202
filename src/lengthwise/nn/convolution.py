"""The short causal convolution in front of a linear-attention memory."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lengthwise.nn.decoding import bypassable
from lengthwise.nn.mixer import Call, check_rows, require_positive
from lengthwise.ops.backends import HasBackend, runs_eagerly_native
from lengthwise.ops.native import layer_ops
from lengthwise.ops.packing import real_lengths


@bypassable
class ShortConvolution(nn.Module, HasBackend):
    """SiLU of a depthwise convolution over each sequence's last `width` real tokens."""

    def __init__(self, channels: int, width: int, bias: bool) -> None:
        super().__init__()
        require_positive(conv_size=width)
        self.weight = nn.Parameter(torch.empty(channels, 1, width))
        self.bias = nn.Parameter(torch.empty(channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.weight.shape[-1] ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, history: Tensor | None, call: Call) -> tuple[Tensor, Tensor]:
        """x is [B, T, C]. A history, [N, width − 1, C], holds the latest inputs, oldest first."""
        if history is not None:
            check_rows(history, call)
        tensors = x, history, self.weight, self.bias
        if runs_eagerly_native(self.backend, *tensors):
            y, latest = layer_ops.Convolution.call(*tensors, call.mask, call.cu_seqlens)
            return y, latest
        channels, _, width = self.weight.shape
        if history is None:
            history = x.new_zeros(call.sequences, width - 1, channels)
        history = history.to(x.dtype)
        if call.mask is None and call.cu_seqlens is None:
            rows = torch.cat([history, x], 1)
            return self._slide(rows), rows[:, x.shape[1] :].clone()
        stream, tokens, latest = _compact(x, history, call)
        y = self._slide(stream[None])[0].index_select(0, tokens - (width - 1))
        return y.view(x.shape), stream[latest]

    def _slide(self, rows: Tensor) -> Tensor:
        # As an image of height 1 the rows are already channels-last, so nothing is transposed.
        image, kernel = rows.mT.unsqueeze(2), self.weight.unsqueeze(2)
        return F.silu(F.conv2d(image, kernel, self.bias, groups=len(kernel)).squeeze(2).mT)


def _compact(x: Tensor, history: Tensor, call: Call) -> tuple[Tensor, Tensor, Tensor]:
    """Lay out each sequence's history and then its real tokens in one stream.

    Returns the stream, the row of each token in it, and the rows of the new histories.
    """
    (batch, length, channels), (sequences, past, _) = x.shape, history.shape
    flat = torch.arange(batch * length, device=x.device)
    if call.cu_seqlens is None:
        sequence = flat // length
    else:
        sequence = torch.bucketize(flat, call.cu_seqlens[1:].to(flat), right=True)
    real = torch.ones_like(flat, dtype=torch.bool) if call.mask is None else call.mask.flatten()
    spare = batch * length + sequences * past  # masked tokens go here, after all that is read
    tokens = torch.where(real, real.cumsum(0) - 1 + (sequence + 1) * past, spare)

    lengths = real_lengths(x, call.mask, call.cu_seqlens)
    latest = ((lengths + past).cumsum(0) - past)[:, None] + torch.arange(past, device=x.device)
    stream = x.new_zeros(spare + 1, channels)
    stream.index_add_(0, (latest - lengths[:, None]).flatten(), history.flatten(0, 1))
    return stream.index_add_(0, tokens, x.flatten(0, 1)), tokens, latest
