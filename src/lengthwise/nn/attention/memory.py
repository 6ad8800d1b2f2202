"""A recurrent memory of the tokens that have left a sliding window.

Shapes: N sequences, T tokens, H query heads, K head size.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lengthwise.nn.attention.partial import Partial
from lengthwise.nn.mixer import Mixer, has_own_init
from lengthwise.nn.mixers.table import RECURRENT
from lengthwise.nn.options import IdleOption
from lengthwise.nn.projections import projection
from lengthwise.ops.precision import widen

INITIAL_LOGIT = -2.0  # of the memory's share of a head's output


class Memory(nn.Module):
    """Any recurrent mixer, run on [qₜ, kₜ₋w, vₜ₋w]: the query, and what leaves the window for it.

    The first H · K channels of the mixer's output stand for the mean value of all that has left.
    Each head moves towards that by the share sigmoid(W q + b + c · the window's log-sum-exp).

    `options` contains `mixer`, which is a name or a class, and that mixer's keywords.
    """

    def __init__(
        self,
        options: Mapping[str, Any],
        num_heads: int,
        num_kv_heads: int,
        head_dim: int,
        shared: Mapping[str, float],
    ) -> None:
        super().__init__()
        self.num_heads, self.num_kv_heads, self.head_dim = num_heads, num_kv_heads, head_dim
        size = (num_heads + 2 * num_kv_heads) * head_dim
        # They standardize the input. A pretrained model's keys lie far from the origin.
        self.mean = nn.Parameter(torch.empty(size))
        self.log_std = nn.Parameter(torch.empty(size))
        self.mixer = _build(options, size, shared)
        self.gate = projection(num_heads * head_dim, num_heads, bias=True)
        self.gate_on_mass = nn.Parameter(torch.empty(num_heads))
        self._init_own()

    def init_weights(self) -> None:
        self._init_own()
        if has_own_init(self.mixer):
            self.mixer.init_weights()

    def _init_own(self) -> None:
        for parameter in (self.mean, self.log_std, self.gate.weight, self.gate_on_mass):
            nn.init.zeros_(parameter)
        nn.init.constant_(self.gate.bias, INITIAL_LOGIT)

    def forward(
        self, qkv: Tensor, window_mass: Tensor, real: Tensor, state: Any, inplace: bool
    ) -> tuple[Partial, Any]:
        """qkv is [N, T, H + 2 · KV heads, K], without RoPE. `window_mass` is [N, H, T, 1]."""
        queries = self.num_heads * self.head_dim
        std = self.log_std.exp()
        x = ((qkv.flatten(2) - self.mean) / std).to(self.mean.dtype)
        y, state = self.mixer(x, state, real, inplace=inplace)

        by_group = (self.num_kv_heads, -1, self.head_dim)
        v_mean, v_std = (
            own[-self.num_kv_heads * self.head_dim :].view(by_group) for own in (self.mean, std)
        )
        values = widen(y[..., :queries]).unflatten(-1, by_group) * v_std + v_mean
        logits = widen(self.gate(x[..., :queries])).mT[..., None]
        log_mass = window_mass + logits + self.gate_on_mass[:, None, None] * window_mass
        return Partial(values.flatten(2, 3).transpose(1, 2), log_mass).only_where(real), state

    @torch.no_grad()
    def empty_state(self, sequences: int) -> Any:
        x = self.mean.new_zeros(sequences, 1, len(self.mean))
        return self.mixer(x, None, x[..., 0].bool())[1]


def _build(options: Mapping[str, Any], size: int, shared: Mapping[str, float]) -> Mixer[Any]:
    keywords = dict(options)
    kind = keywords.pop("mixer", None)
    kind = RECURRENT.get(kind, kind) if isinstance(kind, str) else kind
    if not (isinstance(kind, type) and issubclass(kind, Mixer)) or kind.is_attention:
        names = ", ".join(RECURRENT)
        raise ValueError(f"memory.mixer must be a recurrent mixer, such as one of {names}")
    takes = inspect.signature(kind).parameters
    keywords = {**{key: value for key, value in shared.items() if key in takes}, **keywords}
    try:
        mixer = kind(size, **keywords)
    except IdleOption as idle:
        raise IdleOption(idle.reason, "memory", *idle.path) from None
    except ValueError as error:
        raise ValueError(f"in the memory, whose hidden size is {size}, {error}") from None
    if mixer.values_per_token():
        raise ValueError(f"a memory's state must not grow, and that of {kind.__name__} does")
    return mixer
