"""Which code runs an op."""

from typing import Literal, Protocol

import torch
from torch import Tensor

from lengthwise.ops import chunked, native, reference
from lengthwise.ops.moments import KeyMoments
from lengthwise.ops.native import builds
from lengthwise.ops.native.arrays import READABLE, untraced
from lengthwise.ops.portable import Portable

BackendName = Literal["reference", "torch", "native"]


class Backend(Protocol):
    """What a backend provides. Its arguments are checked, and it trusts them.

    A recurrence is GLA, or the delta rule when beta is given. Its g always has a last axis, of K
    or 1. CCQ's `sums` are the packed Σ k kᵀ and Σ k.
    """

    def recurrence(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor | None,
        scale: float,
        state: Tensor | None,
        mask: Tensor | None,
        cu_seqlens: Tensor | None,
        output_final_state: bool,
    ) -> tuple[Tensor, Tensor | None]: ...

    def recurrence_step(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor | None,
        scale: float,
        state: Tensor,
        mask: Tensor | None,
    ) -> Tensor: ...

    def ccq(
        self,
        q: Tensor,
        k: Tensor,
        strength: Tensor,
        centered: bool,
        sums: tuple[Tensor, Tensor],
        count: Tensor,
        mask: Tensor | None,
        cu_seqlens: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]: ...

    def ccq_step(
        self,
        q: Tensor,
        k: Tensor,
        strength: Tensor,
        centered: bool,
        moments: KeyMoments,
        mask: Tensor | None,
    ) -> Tensor: ...


_BACKENDS: dict[str, Backend] = {
    "reference": Portable(reference.scan, reference.moment),
    "torch": Portable(chunked.scan, chunked.moment),
    "native": native,
}


def resolve(name: str | None, device: torch.device, dtype: torch.dtype) -> str:
    """The name of the backend that will run. A named one either applies or raises."""
    native_applies = device.type == "cpu" and dtype != torch.float64
    if name is None:
        return "native" if native_applies and builds.available_or_warn() else "torch"
    if not isinstance(name, str) or name not in _BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(_BACKENDS)} or None, got {name!r}")
    if name == "native" and not native_applies:
        raise ValueError(
            "backend 'native' runs float32, bfloat16 and float16 on a CPU, "
            f"got {dtype} on {device}: use backend='torch'"
        )
    if name == "native" and not builds.SUPPORTED:
        raise RuntimeError(f"backend 'native' is unavailable. {builds.WHY_UNAVAILABLE}")
    return name


def select(name: str | None, x: Tensor) -> Backend:
    return _BACKENDS[resolve(name, x.device, x.dtype)]


def runs_eagerly_native(name: str | None, *tensors: Tensor | None) -> bool:
    """Whether the native backend applies to these tensors, and nothing is tracing them."""
    if name not in (None, "native") or not builds.SUPPORTED or not untraced(*tensors):
        return False
    return all(x is None or (x.is_cpu and x.dtype in READABLE) for x in tensors)


class HasBackend:
    """A module that runs ops. None picks the fastest backend."""

    backend: BackendName | None = None
