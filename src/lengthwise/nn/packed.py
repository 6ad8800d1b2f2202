"""Attention over documents that are packed in one row, in a number of ops that is always the same.

Shapes: T tokens, N documents, L the longest one's length, H heads, K head size.
"""

from itertools import pairwise

import torch
from torch import Tensor

from lengthwise.nn.pages import Page, Softmax
from lengthwise.ops.packing import keep, on_device

LARGEST_FLASH_HEAD = 256


class Documents:
    def __init__(self, cu_seqlens: Tensor, device: torch.device) -> None:
        self.cu_seqlens = cu_seqlens
        self._lengths = [end - start for start, end in pairwise(cu_seqlens.tolist())]
        self.longest = max(self._lengths)
        self.offsets = on_device(cu_seqlens, device)
        tokens = torch.arange(sum(self._lengths), device=device)
        self.numbers = torch.bucketize(tokens, self.offsets[1:], right=True)  # [T]: whose token
        self.positions = tokens - self.offsets[self.numbers]

    def rows(self, page: Page) -> tuple[Page, Tensor]:
        """A page of [1, H, T, K] as one row for each document, and which places are real."""
        index = self.offsets[:-1, None] + torch.arange(self.longest, device=self.offsets.device)
        real = index < self.offsets[1:, None]
        parts = (keep(x[0].transpose(0, 1)[index * real], real).transpose(1, 2) for x in page)
        return Page(*parts), real

    def attend(
        self, q: Tensor, seen: Page, scale: float, span: int | None, softmax: Softmax
    ) -> Tensor:
        """q is [1, H, T, K]. A token sees the latest `span` of its own document, or all."""
        if _has_flash(q):
            return self._by_flash(q, seen, scale, span)
        return self._in_bins(q, seen, span, softmax)

    def _by_flash(self, q: Tensor, seen: Page, scale: float, span: int | None) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn

        group, offsets = q.shape[1] // seen.keys.shape[1], self.offsets.int()
        k, v = (x if group == 1 else x.repeat_interleave(group, 1) for x in seen)
        q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
        window, longest = (-1 if span is None else span - 1, 0), self.longest
        o = varlen_attn(
            q, k, v, offsets, offsets, longest, longest, scale=scale, window_size=window
        )
        assert isinstance(o, Tensor)
        return o.transpose(0, 1)[None]

    def _in_bins(self, q: Tensor, seen: Page, span: int | None, softmax: Softmax) -> Tensor:
        """Neighbouring documents share a row of L places, so padding at most doubles the tokens."""
        size, starts, end = self.longest, [], 0
        for length in self._lengths:
            if end % size + length > size:
                end += -end % size
            starts.append(end)
            end += length
        bins = -(-end // size)
        slots = on_device(torch.tensor(starts, device="cpu"), q.device)[self.numbers]
        slots = slots + self.positions

        def binned(x: Tensor) -> Tensor:
            spread = x.new_zeros(bins * size, *x.shape[1:]).index_copy(0, slots, x)
            return torch.unflatten(spread, 0, (bins, size))

        # Pads form a document of their own, with the number 0.
        owners, places = binned(self.numbers + 1), torch.arange(size, device=q.device)
        ages = places[:, None] - places
        visible = (owners[:, :, None] == owners[:, None]) & ((ages >= 0) & (ages < (span or size)))
        q, k, v = (binned(x[0].transpose(0, 1)).transpose(1, 2) for x in (q, *seen))
        o = softmax(q, Page(k, v), visible, False).transpose(1, 2).flatten(0, 1)
        return o.index_select(0, slots).transpose(0, 1)[None]


def _has_flash(q: Tensor) -> bool:
    """Whether torch's kernel for sequences of varying length can take these queries."""
    if not (q.is_cuda and q.dtype in (torch.bfloat16, torch.float16)):
        return False
    fits = q.shape[-1] % 8 == 0 and q.shape[-1] <= LARGEST_FLASH_HEAD
    built = bool(torch.backends.cuda.is_flash_attention_available()) and not torch.version.hip
    return fits and built and torch.cuda.get_device_capability(q.device)[0] >= 8
