"""Causal softmax attention. Shapes: N sequences, S earlier tokens, H heads, K head size."""

from contextlib import nullcontext
from dataclasses import dataclass
from itertools import pairwise
from operator import itemgetter
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lengthwise.nn.basics import Linear, split_heads
from lengthwise.nn.mixer import Call, Mixer, check_rows, divide, require_choice, require_positive
from lengthwise.nn.states import map_tensors
from lengthwise.ops.precision import no_autocast, state_dtype, widen

# Up to this many keys, a CPU trains attention in fp32: its bf16 backward pass is up to 5× slower.
SHORT = 256


@dataclass(frozen=True, eq=False)
class AttentionState:
    """Every key and value so far. A token's position is the number of real ones before it."""

    keys: Tensor  # [N, S, H, K]
    values: Tensor  # [N, S, H, K]
    real: Tensor | None  # [N, S]; None when no token is masked
    shifted: Tensor | None  # [N, H, K]: what the latest real token adds to the next one's key


torch.export.register_dataclass(AttentionState, serialized_type_name="lengthwise.nn.AttentionState")


class ShiftProjection(Linear):
    """Starts as a copy of the query projection, or of one query head for each key head."""

    def __init__(self, queries: Linear, num_heads: int, num_kv_heads: int) -> None:
        self._source = (queries, num_heads, num_heads // num_kv_heads)  # a tuple is no submodule
        super().__init__(queries.in_features, queries.out_features * num_kv_heads // num_heads)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        queries, heads, group = self._source
        self.weight.copy_(torch.unflatten(queries.weight, 0, (heads, -1))[::group].flatten(0, 1))


class Attention(Mixer[AttentionState]):
    """Multi-head attention over all earlier tokens, through `scaled_dot_product_attention`.

    Args:
        head_dim: Defaults to ``hidden_size / num_heads``.
        num_kv_heads: Fewer than `num_heads` makes consecutive query heads share a key head.
        positions: "rope" for rotary embeddings, or "none".
        key_shift: Each key also gets a projection of the token before it. That starts equal to the
            query projection, so that one layer can find what followed a token.
        log_scale: Multiplies the scores by ln(1 + tokens so far), so that the weight on one token
            need not thin out with length.

    `temperature` divides the scores. It is 1, and is not saved.
    """

    state_type = AttentionState
    is_attention = True

    def __init__(
        self,
        hidden_size: int,
        num_heads: int = 4,
        *,
        head_dim: int | None = None,
        num_kv_heads: int | None = None,
        positions: Literal["rope", "none"] | None = "rope",
        rope_theta: float = 10000.0,
        key_shift: bool = False,
        log_scale: bool = False,
    ) -> None:
        super().__init__(hidden_size)
        if head_dim is None:
            head_dim = divide(hidden_size, "hidden_size", num_heads, "num_heads")
        require_positive(num_heads=num_heads, head_dim=head_dim)
        require_choice("positions", positions, ("rope", "none", None))
        self.num_heads = num_heads
        self.num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        divide(num_heads, "num_heads", self.num_kv_heads, "num_kv_heads")
        if positions == "rope" and head_dim % 2:
            raise ValueError(f"head_dim must be even for rotary positions, got {head_dim}")
        if not rope_theta > 0:
            raise ValueError(f"rope_theta must be positive, got {rope_theta}")
        self.positions, self.rope_theta = positions, rope_theta
        self.log_scale, self.temperature = log_scale, 1.0

        self.q_proj = Linear(hidden_size, num_heads * head_dim)
        self.k_proj = Linear(hidden_size, self.num_kv_heads * head_dim)
        self.v_proj = Linear(hidden_size, self.num_kv_heads * head_dim)
        self.o_proj = Linear(num_heads * head_dim, hidden_size)
        self.shift_proj = (
            ShiftProjection(self.q_proj, num_heads, self.num_kv_heads) if key_shift else None
        )

    def mix(
        self, x: Tensor, state: AttentionState | None, call: Call
    ) -> tuple[Tensor, AttentionState]:
        if state is not None:
            check_rows(state.keys, call)
        if call.cu_seqlens is None:
            o, state = self._attend(self._project(x), call.mask, state)
        else:
            o, state = self._attend_packed(
                self._project(x), call.mask, state, call.cu_seqlens.tolist()
            )
        return self.o_proj(o.flatten(-2)), state

    def last_scores(self, x: Tensor) -> Tensor:
        """[B, H, T]: what the last token of whole, unpadded rows puts into its softmax."""
        q, state = self._extend(self._project(x), None, None)
        keys = state.keys.repeat_interleave(self.num_heads // self.num_kv_heads, 2)
        return torch.einsum("bhk,bthk->bht", q[:, -1], keys) * self._scale(q)

    def _scale(self, q: Tensor) -> float:
        return float(q.shape[-1] ** -0.5 / self.temperature)

    def _project(self, x: Tensor) -> list[Tensor]:
        """q, k, v, and with `key_shift` what each token adds to the next key."""
        shared = [self.k_proj, self.v_proj, *filter(None, [self.shift_proj])]
        q = split_heads(self.q_proj(x), self.num_heads)
        return [q, *(split_heads(proj(x), self.num_kv_heads) for proj in shared)]

    def _extend(
        self, heads: list[Tensor], mask: Tensor | None, state: AttentionState | None
    ) -> tuple[Tensor, AttentionState]:
        """The finished queries, and the state with the new keys and values in it."""
        q, k, v, *shifts = heads
        past, real = (0, mask) if state is None else (state.keys.shape[1], None)
        if state is not None and (mask is not None or state.real is not None):
            real = torch.cat([_flags(state.real, state.keys), _flags(mask, k)], 1)
        slots = torch.arange(past + q.shape[1], device=q.device)
        positions = (slots[None] if real is None else F.relu(real.cumsum(1) - 1))[:, past:]
        shifted = None
        if shifts:
            added, shifted = _delay(shifts[0], None if state is None else state.shifted, mask)
            k = k + added
        if self.positions == "rope":
            q, k = _rotate(q, k, positions, self.rope_theta)
        if self.log_scale:
            q = (q * (positions + 2).to(state_dtype(q.dtype)).log()[:, :, None, None]).to(q.dtype)
        if state is not None:
            k, v = torch.cat([state.keys.to(k), k], 1), torch.cat([state.values.to(v), v], 1)
        return q, AttentionState(k, v, real, shifted)

    def _attend(
        self, heads: list[Tensor], mask: Tensor | None, state: AttentionState | None
    ) -> tuple[Tensor, AttentionState]:
        q, state = self._extend(heads, mask, state)
        slots = torch.arange(state.keys.shape[1], device=q.device)
        past, visible = len(slots) - q.shape[1], None
        if state.real is not None:
            # A pad sees itself, so that no row of the softmax is empty.
            own = slots[past:, None]
            visible = ((slots <= own) & state.real[:, None, None]) | (slots == own)
        elif past and q.shape[1] > 1:
            visible = slots <= slots[past:, None]
        qkv = [x.transpose(1, 2) for x in (q, state.keys, state.values)]
        wide = q.is_cpu and len(slots) <= SHORT and any(x.requires_grad for x in qkv)
        queries, keys, values = map(widen, qkv) if wide else qkv
        with no_autocast(q) if wide else nullcontext():
            o = F.scaled_dot_product_attention(
                queries,
                keys,
                values,
                attn_mask=visible,
                is_causal=visible is None and past == 0,
                scale=self._scale(q),
                enable_gqa=self.num_kv_heads != self.num_heads,
            )
        return o.transpose(1, 2).to(q.dtype), state

    def _attend_packed(
        self,
        heads: list[Tensor],
        mask: Tensor | None,
        state: AttentionState | None,
        offsets: list[int],
    ) -> tuple[Tensor, AttentionState]:
        """One sequence at a time, so that the cost is that of the blocks on the diagonal."""
        outputs, ends, shifts = [], [], []
        for n, (start, end) in enumerate(pairwise(offsets)):
            own = map_tensors(itemgetter(slice(n, n + 1)), state)
            own_mask = None if mask is None else mask[:, start:end]
            o, own = self._attend([x[:, start:end] for x in heads], own_mask, own)
            outputs.append(o)
            ends.append((own.keys[0], own.values[0], _flags(own.real, own.keys)[0]))
            shifts += [] if own.shifted is None else [own.shifted]
        k, v, real = (
            pad_sequence(list(part), batch_first=True) for part in zip(*ends, strict=True)
        )
        shifted = torch.cat(shifts) if shifts else None
        return torch.cat(outputs, 1), AttentionState(k, v, real, shifted)


def _delay(x: Tensor, carried: Tensor | None, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """x, [B, T, H, K], at the real token before each one, and at the last real token."""
    first = x.new_zeros(len(x), *x.shape[2:]) if carried is None else carried.to(x)
    rows = torch.cat([first[:, None], x], 1)
    if mask is not None:
        places = F.pad(mask, (1, 0)) * torch.arange(rows.shape[1], device=x.device)
        rows = rows.take_along_dim(places.cummax(1).values[:, :, None, None], 1)
    return rows[:, :-1], rows[:, -1].clone()


def _flags(real: Tensor | None, keys: Tensor) -> Tensor:
    return keys.new_ones(keys.shape[:2], dtype=torch.bool) if real is None else real


def _rotate(q: Tensor, k: Tensor, positions: Tensor, theta: float) -> tuple[Tensor, Tensor]:
    """Turn channel i and channel i + K/2 together, by position · theta^(−2i/K)."""
    half = q.shape[-1] // 2
    # In fp32 the angle at position 100,000 would be off by 0.004. MPS has no fp64.
    dtype = torch.float32 if q.device.type == "mps" else torch.float64
    frequencies = theta ** -(torch.arange(half, device=q.device, dtype=dtype) / half)
    angles = positions[:, :, None, None] * frequencies
    cos, sin = (x.to(state_dtype(q.dtype)) for x in (angles.cos(), angles.sin()))
    cos, sin = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)

    def turn(x: Tensor) -> Tensor:
        return (widen(x) * cos + widen(x).roll(half, -1) * sin).to(x.dtype)

    return turn(q), turn(k)
