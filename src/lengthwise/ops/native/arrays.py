"""Tensors as the kernels take them."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]


def capsules(*values: object) -> tuple[object, ...]:
    """Each tensor as a DLPack capsule over the same memory; other values as they are."""
    return tuple(to_dlpack(x) if isinstance(x, Tensor) else x for x in values)


def readable(x: Tensor) -> Tensor:
    """The kernels read float32 and bfloat16."""
    return x if x.dtype in (torch.float32, torch.bfloat16) else x.float()


def offsets(cu_seqlens: Tensor | None) -> Tensor | None:
    return None if cu_seqlens is None else cu_seqlens.long()


def result(
    like: Tensor, mask: Tensor | None, *shape: int, dtype: torch.dtype | None = None
) -> Tensor:
    """Memory for a per-token result. The kernels skip masked tokens, which must come out zero."""
    allocate = like.new_empty if mask is None else like.new_zeros
    return allocate(shape or like.shape, dtype=dtype)


def add_token_axis(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.unsqueeze(1)


@contextmanager
def contiguous_in_place(*tensors: Tensor) -> Iterator[list[Tensor]]:
    """Contiguous stand-ins whose changes reach the originals."""
    stand_ins = [x.contiguous() for x in tensors]
    yield stand_ins
    for original, stand_in in zip(tensors, stand_ins, strict=True):
        if stand_in is not original:
            original.copy_(stand_in)
