"""The copy head: next-token probabilities from what followed similar text earlier in the sequence.

Each head attends over the tokens so far, and its weights are a distribution aₕ over the vocabulary.
With p the output head's distribution, the model predicts

    (p + Σₕ exp(zₕ) aₕ) / (1 + Σₕ exp(zₕ)),      zₕ = wₕ · hidden + bₕ + cₕ · log Σ exp(scores).

The last term is the evidence for a copy, and grows with the number of matches. Chance alone gives
a long text more of them than training ever showed. So past a horizon, the sum is scaled down to
that many tokens' worth.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lengthwise.nn import init
from lengthwise.nn.attention.paged import PagedCache, stack
from lengthwise.nn.attention.ring import QUERIES
from lengthwise.nn.attention.softmax import KV, RunningSums, online_softmax, scores_at_once
from lengthwise.nn.attention.suffix import SuffixMatch
from lengthwise.nn.basics import split_heads
from lengthwise.nn.mixer import Call, may_overwrite
from lengthwise.nn.options import LARGEST_HEAD, MOST_HEADS, MOST_TOKENS, require_up_to
from lengthwise.nn.projections import projection
from lengthwise.nn.states import sequence, token_range
from lengthwise.ops.backends.dispatch import HasBackend, runs_in_cpp
from lengthwise.ops.backends.native.copying_ops import TargetShare
from lengthwise.ops.packing import keep
from lengthwise.ops.precision import state_dtype, widen

EPS = 1e-6
QUERY_GAIN = 16.0  # A score is this many times the mean product of a query and a key.
INITIAL_BIAS, INITIAL_TRUST, USUAL_EVIDENCE = -3.0, 0.3, 6.0
FEWEST_MIXED = 32  # positions at a time


@dataclass(frozen=True, eq=False)
class CopyState:
    cache: PagedCache  # Its values are the tokens' ids.
    suffix: Tensor


torch.export.register_dataclass(CopyState, serialized_type_name="lengthwise.nn.CopyState")


class Lookup(NamedTuple):
    """The last T tokens of some sequences, and all that they may copy."""

    q: Tensor  # [N, H, T, K]
    gates: Tensor  # [N, H, T]: z without the evidence
    cache: PagedCache
    excess: Tensor  # [N or 1, 1, T]: the log of how many horizons each token sees, or 0
    window: int | None

    @property
    def length(self) -> int:
        return self.q.shape[2]

    def part(self, start: int, end: int) -> "Lookup":
        q, gates, excess = (x[:, :, start:end] for x in (self.q, self.gates, self.excess))
        cache = self.cache.first(self.cache.size - self.length + end)
        return Lookup(q, gates, cache, excess, self.window)


class _Tokens(NamedTuple):
    """The head's inputs, each [B, T, ...]."""

    early: Tensor
    hidden: Tensor | None
    ids: Tensor
    mask: Tensor | None


class CopyHead(nn.Module, HasBackend):
    """Its keys come from the input of the model's last layer, which a prompt has to compute anyway.

    Args:
        suffix_match: The tokens that a match compares at initialization, as in `Attention`.
        horizon: One to three times the training length.

    The attribute `window`, which is not saved, limits it to the latest so many real tokens.
    """

    def __init__(
        self,
        hidden_size: int,
        num_heads: int = 2,
        head_dim: int = 32,
        suffix_match: int = 4,
        horizon: int = 512,
    ) -> None:
        super().__init__()
        require_up_to(MOST_HEADS, num_heads=num_heads)
        require_up_to(LARGEST_HEAD, head_dim=head_dim)
        require_up_to(MOST_TOKENS, horizon=horizon)
        self.window: int | None = None
        self.num_heads, self.head_dim, self.horizon = num_heads, head_dim, horizon
        self.q_proj = projection(hidden_size, num_heads * head_dim)
        self.k_proj = projection(hidden_size, num_heads * head_dim)
        self.late_q_proj = projection(hidden_size, num_heads * head_dim)
        self.gate_proj = projection(hidden_size, num_heads)
        self.suffix = SuffixMatch(suffix_match, num_heads, head_dim)
        self.bias = nn.Parameter(torch.empty(num_heads))
        self.trust = nn.Parameter(torch.empty(num_heads))
        self.init_weights()

    def init_weights(self) -> None:
        init.normal(self.q_proj, std=(3 * self.q_proj.in_features) ** -0.5)
        init.normal(self.k_proj, self.late_q_proj, self.gate_proj, std=0)
        self.suffix.reset_parameters()
        nn.init.constant_(self.bias, INITIAL_BIAS)
        nn.init.constant_(self.trust, INITIAL_TRUST)

    def cache_bytes(self, tokens: int, dtype: torch.dtype) -> int:
        each = self.num_heads * self.head_dim * state_dtype(dtype).itemsize + torch.int64.itemsize
        return each * min(tokens, self.window or tokens)

    def forward(
        self, early: Tensor, hidden: Tensor | None, ids: Tensor, state: CopyState | None, call: Call
    ) -> tuple[list[Lookup], CopyState]:
        """Lookups that cover the tokens in order. Without `hidden`, none."""
        early = keep(F.rms_norm(widen(early), early.shape[-1:], eps=EPS).to(early.dtype), call.mask)
        tokens = _Tokens(early, hidden, ids, call.mask)
        if call.cu_seqlens is None:
            return self._in_pieces(tokens, state, may_overwrite(call))
        lookups, ends = [], []
        for n, (start, end) in enumerate(pairwise(call.cu_seqlens.tolist())):
            part = token_range(tokens, start, end)
            if start == end:  # A masked token stands in for an empty sequence.
                masked = torch.zeros_like(ids[:, :1], dtype=torch.bool)
                part = _Tokens(early[:, :1], None, ids[:, :1], masked)
            found, after = self._in_pieces(part, sequence(state, n), inplace=False)
            lookups += found
            ends.append(after)
        cache = stack([end.cache for end in ends])
        return lookups, CopyState(cache, torch.cat([end.suffix for end in ends]))

    def mixed(self, lookups: list[Lookup], logits: Tensor, kept: slice | Tensor) -> Tensor:
        """The model's log-probabilities, given the output head's logits at the `kept` positions.

        Each head has a distribution over the vocabulary, so it takes a few positions at a time.
        """
        rows, length, size = logits.shape
        if length == 0:
            return widen(logits)
        most = scores_at_once(logits.device) // (rows * self.num_heads * size)
        parts = list(_select(lookups, kept, max(FEWEST_MIXED, most)))
        results = []
        for part, own in zip(parts, logits.split([p.length for p in parts], 1), strict=True):
            copied, log_total = self._copied(part, None, size)
            results.append(torch.logaddexp(widen(own).log_softmax(-1), copied) - log_total)
        return torch.cat(results, 1)

    def odds(self, lookups: list[Lookup], targets: Tensor) -> tuple[Tensor, Tensor]:
        """[B, T] each: log Σₕ exp(zₕ) aₕ(target), and log (1 + Σₕ exp(zₕ))."""
        own = targets.split([lookup.length for lookup in lookups], 1)
        parts = [self._copied(*pair, 1) for pair in zip(lookups, own, strict=True)]
        copied, log_total = (torch.cat(part, 1)[..., 0] for part in zip(*parts, strict=True))
        return copied, log_total

    def _in_pieces(
        self, tokens: _Tokens, state: CopyState | None, inplace: bool
    ) -> tuple[list[Lookup], CopyState]:
        """Under a window, old keys are dropped after each piece, so that the time is linear."""
        if self.window is None:
            return self._extend(tokens, state, inplace)
        size = max(QUERIES, self.window)
        lookups = []
        for start in range(0, tokens.ids.shape[1], size):
            found, state = self._extend(token_range(tokens, start, start + size), state, inplace)
            lookups += found
            if state.cache.size > self.window:
                state = CopyState(state.cache.latest(self.window), state.suffix)
        assert state is not None
        return lookups, state

    def _extend(
        self, tokens: _Tokens, state: CopyState | None, inplace: bool
    ) -> tuple[list[Lookup], CopyState]:
        early, hidden, ids, mask = tokens
        q, k = (split_heads(proj(early), self.num_heads) for proj in (self.q_proj, self.k_proj))
        q, previous, suffix = self.suffix(q, None if state is None else state.suffix, mask)
        k = F.rms_norm(k + previous, k.shape[-1:], eps=EPS)
        new = KV(k.transpose(1, 2), ids.long()[:, None, :, None])
        cache = (PagedCache() if state is None else state.cache).extended(new, mask, inplace)
        if hidden is None:
            return [], CopyState(cache, suffix)
        late = split_heads(self.late_q_proj(hidden), self.num_heads)
        q = (q * QUERY_GAIN + late * self.head_dim**0.5) / self.head_dim
        gates = widen(self.gate_proj(hidden)) + self.bias
        if cache.real is None:
            seen = torch.arange(cache.size - q.shape[1], cache.size, device=q.device)[None] + 1
        else:
            seen = cache.real.cumsum(1)[:, -q.shape[1] :]
        if self.window is not None:
            seen = seen.clamp(max=self.window)
        excess = (seen.to(gates.dtype) / self.horizon).clamp(min=1).log()[:, None]
        lookup = Lookup(q.transpose(1, 2), gates.mT, cache, excess, self.window)
        return [lookup], CopyState(cache, suffix)

    def _copied(self, lookup: Lookup, targets: Tensor | None, size: int) -> tuple[Tensor, Tensor]:
        """`odds` for one lookup: [N, T, 1] of the targets, or without them [N, T, size] of all."""
        if targets is not None and self._has_kernel(lookup):
            log_sum, shares = _by_kernel(lookup, targets)
        else:
            log_sum, shares = _in_blocks(lookup, targets, size)
        evidence = log_sum - lookup.excess[..., None] - USUAL_EVIDENCE
        z = lookup.gates[..., None] + self.trust[:, None, None] * evidence
        top = z.detach().amax(1)
        copied = (shares * (z - top[:, None]).exp()).sum(1)
        log_copied = copied.clamp(min=torch.finfo(copied.dtype).tiny ** 0.5).log() + top
        return log_copied, F.softplus(z.logsumexp(1))

    def _has_kernel(self, lookup: Lookup) -> bool:
        """It is for training, as it takes all keys at once."""
        cache = lookup.cache
        plain = torch.is_grad_enabled() and cache.real is None and len(cache.pages) == 1
        return plain and runs_in_cpp(self.backend, lookup.q, cache.pages[0].keys)


def _by_kernel(lookup: Lookup, targets: Tensor) -> tuple[Tensor, Tensor]:
    keys, ids = lookup.cache.joined()
    q, k, window = lookup.q.transpose(1, 2), keys.transpose(1, 2), lookup.window or MOST_TOKENS
    log_sum, shares = TargetShare.call(q, k, ids[:, 0, :, 0], targets.long(), window)
    return log_sum.mT[..., None], shares.mT[..., None]


def _in_blocks(lookup: Lookup, targets: Tensor | None, size: int) -> tuple[Tensor, Tensor]:
    """log Σ exp(scores), [N, H, T, 1], and aₕ of the targets, or without them of all tokens."""
    sums = RunningSums()
    visible = partial(lookup.cache.visible, lookup.length, span=lookup.window)
    for block, weights, highest in online_softmax(lookup.q, lookup.cache.pages, visible, size):
        ids = block.values.mT  # [N, 1, 1, S]
        if targets is None:
            share = weights.new_zeros(*weights.shape[:3], size).scatter_add_(
                3, ids.expand_as(weights), weights
            )
        else:
            share = (weights * (ids == targets[:, None, :, None])).sum(-1, keepdim=True)
        sums.add(share, weights, highest)
    assert sums.highest is not None
    return sums.highest + sums.mass.log(), sums.total / sums.mass


def _select(lookups: list[Lookup], kept: slice | Tensor, most: int) -> Iterator[Lookup]:
    """The `kept` positions, as lookups of at most so many consecutive ones."""
    total = sum(lookup.length for lookup in lookups)
    if isinstance(kept, slice):
        runs = [kept.indices(total)[:2]]
    else:
        runs = []
        for position in torch.arange(total, device="cpu")[kept.cpu()].tolist():
            if runs and runs[-1][1] == position:
                runs[-1] = (runs[-1][0], position + 1)
            else:
                runs.append((position, position + 1))
    for first, last in runs:
        for lookup in lookups:
            end = min(last, lookup.length)
            for start in range(max(first, 0), end, most):
                yield lookup.part(start, min(start + most, end))
            first, last = first - lookup.length, last - lookup.length
