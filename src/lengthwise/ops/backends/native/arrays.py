"""Tensors as the kernels take them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from lengthwise import torch_private

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
READABLE = (torch.float32, torch.bfloat16)


def untraced(*tensors: Tensor | None) -> bool:
    """Whether a kernel may take these tensors behind the back of torch's dispatcher.

    It may not while anything traces or transforms the call, as the trace would miss its work.
    """
    if torch_private.is_traced() or torch_private.is_transformed():
        return False
    return all(x is None or type(x) in PLAIN_TYPES for x in tensors)


def capsules(*values: object) -> tuple[object, ...]:
    """Each tensor as a DLPack capsule over the same memory; other values as they are."""
    return tuple([to_dlpack(x) if isinstance(x, Tensor) else x for x in values])


def readable(x: Tensor) -> Tensor:
    return x if x.dtype in READABLE else x.float()


def offsets(cu_seqlens: Tensor | None) -> Tensor | None:
    return None if cu_seqlens is None else cu_seqlens.long()


def result(
    like: Tensor, mask: Tensor | None, *shape: int, dtype: torch.dtype | None = None
) -> Tensor:
    """Memory for a per-token result. The kernels skip masked tokens, which must come out zero."""
    allocate = like.new_empty if mask is None else like.new_zeros
    return allocate(shape or like.shape, dtype=dtype)


def as_matrix(x: Tensor | None) -> Any:
    """All axes but the last as one."""
    return x if x is None or x.ndim == 2 else x.reshape(-1, x.shape[-1])


def add_token_axis(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.unsqueeze(1)


@contextmanager
def contiguous_in_place(*tensors: Tensor) -> Iterator[list[Tensor]]:
    """Contiguous stand-ins whose changes reach the originals, and are known to autograd."""
    stand_ins = [x.contiguous() for x in tensors]
    yield stand_ins
    for original, stand_in in zip(tensors, stand_ins, strict=True):
        if stand_in is not original:
            original.copy_(stand_in)
    torch.autograd.graph.increment_version(tensors)
