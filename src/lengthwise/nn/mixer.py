"""What every mixer has in common. Shapes: B batch, T tokens, N sequences, D hidden size."""

from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from lengthwise.nn.options import require_positive
from lengthwise.ops import checks
from lengthwise.ops.packing import Layout, keep
from lengthwise.torch_private import is_traced, is_transformed

State = TypeVar("State")


@dataclass(frozen=True)
class Call:
    """How the tokens of one call are laid out, and whether its state may be overwritten."""

    mask: Tensor | None
    cu_seqlens: Tensor | None
    sequences: int
    inplace: bool

    @property
    def layout(self) -> Layout:
        return Layout(self.mask, self.cu_seqlens)


class Mixer(nn.Module, Generic[State]):
    """A causal map from [B, T, D] to [B, T, D] that can stop and go on from a state.

    A subclass writes `mix`. Its state is a tensor, or tensors in a NamedTuple, a dataclass, a
    tuple, a list or a dict. Each has the N sequences as its first axis.

    Its constructor leaves it initialized. A class may also define `init_weights`.
    """

    state_type: type[Any] = object  # if it is given, a state of another type is refused
    output_name = "o_proj"  # the projection that the output leaves through
    is_attention = False  # whether the block is absent while attention is delayed

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        require_positive(hidden_size=hidden_size)
        self.hidden_size = hidden_size

    def forward(
        self,
        x: Tensor,
        state: State | None = None,
        mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        *,
        inplace: bool = False,
    ) -> tuple[Tensor, State]:
        """Mix the tokens of x, and return them with the state after the last.

        Args:
            x: ``[B, T, D]``.
            state: What an earlier call returned, or None to start afresh.
            mask: ``[B, T]`` bool. A false token does not exist, and its output is zero.
            cu_seqlens: The N + 1 offsets of sequences packed in one row (B = 1).
            inplace: Allow `state` to be overwritten, which makes one-token decoding faster.
        """
        call = self.checked_call(x, state, mask, cu_seqlens, inplace)
        y, state = self.mix(keep(x, mask), state, call)
        return keep(y, mask), state

    def mix(self, x: Tensor, state: State | None, call: Call) -> tuple[Tensor, State]:
        """`forward` for checked arguments. Masked tokens come in as zeros."""
        raise NotImplementedError

    def init_weights(self) -> None:
        """Fill every parameter and buffer. A model calls this only if the mixer's own class has it.

        Otherwise, the mixer keeps what its constructor set. A constructor calls it as
        ``Class.init_weights(self)``, because a subclass has not yet made its own parameters.
        """

    def absorb(self, x: Tensor, state: State | None, mask: Tensor | None) -> State:
        """Prefill: the state after x, without the outputs. `state` may be overwritten."""
        after: State = self(x, state, mask, inplace=True)[1]
        return after

    def values_per_token(self) -> int:
        """The numbers by which a sequence's state grows with each token."""
        return 0

    def cache_bytes(self, tokens: int, dtype: torch.dtype) -> int:
        """By how much a sequence's state has grown after so many tokens."""
        return tokens * self.values_per_token() * dtype.itemsize

    def at_full_size(self, state: State) -> State:
        """The same state in the shape that it grows to, if it stops growing."""
        return state

    def checked_call(
        self,
        x: Tensor,
        state: State | None,
        mask: Tensor | None,
        cu_seqlens: Tensor | None,
        inplace: bool,
    ) -> Call:
        checks.tensor("x", x, {"B": None, "T": None, "D": self.hidden_size}, checks.FLOATS, None)
        if x.shape[1] == 0:
            raise ValueError("x must contain at least one token")
        checks.mask(mask, {"B": x.shape[0], "T": x.shape[1]}, x.device)
        if state is not None and not isinstance(state, self.state_type):
            wanted, got = self.state_type.__name__, type(state).__name__
            raise TypeError(f"state must be the {wanted} that this mixer returned, got {got}")
        return Call(mask, cu_seqlens, checks.sequences(cu_seqlens, x), inplace)

    def projections(self) -> list[Tensor]:
        """The matrices that Muon trains. By default, all but embeddings and CCQ's gate."""
        return _matrices(self)

    def output_parameters(self) -> list[Tensor]:
        """What `zero_init` sets to zero, so that the first output is zero."""
        try:
            output = attrgetter(self.output_name)(self)
        except AttributeError:
            return []
        if isinstance(output, nn.Linear):
            return list(output.parameters())
        return [output] if isinstance(output, nn.Parameter) else []


def _matrices(module: nn.Module) -> list[Tensor]:
    if not getattr(module, "is_projection", not isinstance(module, nn.Embedding)):
        return []
    found: list[Tensor] = [p for p in module.parameters(recurse=False) if p.ndim == 2]
    for child in module.children():
        found += _matrices(child)
    return list(dict.fromkeys(found))  # Modules may share a matrix.


def has_own_init(mixer: nn.Module) -> bool:
    """An inherited `init_weights` would overwrite what the subclass's constructor has set."""
    return "init_weights" in vars(type(mixer))


def check_rows(state: Tensor, call: Call) -> None:
    if state.shape[0] != call.sequences:
        raise ValueError(f"state contains {state.shape[0]} sequences, but x has {call.sequences}")


def may_step(x: Tensor, state: Tensor, call: Call) -> bool:
    """Whether a one-token op, which overwrites its state and has no backward, fits this call."""
    if not call.inplace or x.shape[1] != 1 or call.cu_seqlens is not None:
        return False
    if torch.is_grad_enabled() or state.requires_grad:
        return False
    return torch.compiler.is_compiling() or is_writable(state)


def may_overwrite(call: Call) -> bool:
    """Whether a call may write its tokens into the state that it was given."""
    return call.inplace and not (torch.is_grad_enabled() or is_traced() or is_transformed())


def is_writable(state: Tensor) -> bool:
    return not state.requires_grad and (
        torch.is_inference_mode_enabled() or not state.is_inference()
    )
