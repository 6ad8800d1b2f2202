"""What a model carries from one call to the next."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from transformers import Cache

from lengthwise.nn.states import first_tensor, map_tensors, tensors_of


class LengthwiseCache(Cache):
    """The state of every layer. A call to the model advances it in place: `copy` it to keep it."""

    # What transformers asks of a cache.
    is_compileable = False
    is_croppable = False

    def __init__(self) -> None:
        super().__init__(layers=[])  # Tools such as peft look for the class. The states are ours.
        self.states: list[Any] = []
        self.copying: Any = None  # the copy head's state
        self.length = 0
        self.attention = True  # whether the model had its attention on
        self._spoilt = False

    def __repr__(self) -> str:
        return f"LengthwiseCache({self.batch_size} rows, {self.length} positions)"

    def __bool__(self) -> bool:
        return True

    @contextmanager
    def advancing(self) -> Iterator[None]:
        """Layers overwrite their states in turn, so a call that stops midway spoils the cache."""
        if self._spoilt:
            raise ValueError(
                "A call was interrupted while it advanced this cache, which cannot be used again: "
                "reset it, or go on from an earlier copy"
            )
        self._spoilt = bool(self.states) and not torch.is_grad_enabled()
        yield
        self._spoilt = False

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """The number of positions seen, pads included."""
        return self.length

    @property
    def batch_size(self) -> int:
        first = first_tensor(self.states)
        return 0 if first is None else len(first)

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self._tensors())

    def copy(self) -> "LengthwiseCache":
        """An independent cache, for reusing a long prefix. It is detached from autograd."""
        other = LengthwiseCache()
        vars(other).update(vars(self))
        other._apply(lambda x: x.detach().clone())
        return other

    def detach(self) -> Self:
        """Cut this cache off from autograd, so that a later loss goes back no further than here."""
        self._apply(Tensor.detach)
        return self

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, object]) -> "LengthwiseCache":
        return self.copy()

    def reset(self) -> None:
        self.states, self.copying, self.length = [], None, 0
        self._spoilt = False

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Keep these rows, each as its own copy."""
        self._apply(lambda x: x.index_select(0, beam_idx.to(x.device)))

    def batch_select_indices(self, indices: Tensor) -> None:
        self.reorder_cache(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(torch.arange(self.batch_size).repeat_interleave(repeats))

    def crop(self, length: int) -> None:
        """Refuses to remove tokens. As in transformers, a negative number counts from the end."""
        if length != 0 and length < self.length:
            refuse_rollback()

    def activate_past_recording(self, **options: object) -> NoReturn:
        refuse_rollback()

    def _tensors(self) -> list[Tensor]:
        return tensors_of([self.states, self.copying])

    def _apply(self, function: Callable[[Tensor], Tensor]) -> None:
        self.states, self.copying = map_tensors(function, [self.states, self.copying])


def refuse_rollback() -> NoReturn:
    raise ValueError(
        "A recurrent state cannot be rolled back, so cropping a cache and assisted or "
        "prompt-lookup decoding are not supported. Keep a cache.copy() from the earlier position."
    )
