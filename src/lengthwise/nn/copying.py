"""The copy head: next-token probabilities from what followed similar text earlier in the sequence.

Each head attends over the tokens so far, and its weights are a distribution aₕ over the vocabulary.
With p the output head's distribution, the model predicts

    (p + Σₕ exp(zₕ) aₕ) / (1 + Σₕ exp(zₕ)),      zₕ = wₕ · hidden + bₕ + cₕ · log Σ exp(scores).

The last term is the evidence for a copy, and grows with the number of matches. Chance alone gives
a long text more of them than training ever showed. So past a horizon, the sum is scaled down to
that many tokens' worth.
"""

from dataclasses import dataclass
from itertools import pairwise
from operator import itemgetter
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lengthwise.nn import pages
from lengthwise.nn.basics import split_heads
from lengthwise.nn.mixer import Call, may_overwrite, require_positive
from lengthwise.nn.pages import Page, Pages, RunningSums
from lengthwise.nn.projections import projection, start_of
from lengthwise.nn.states import map_tensors
from lengthwise.nn.suffix import SuffixMatch
from lengthwise.ops.packing import keep
from lengthwise.ops.precision import widen

EPS = 1e-6
QUERY_GAIN = 16.0  # A score is this many times the mean product of a query and a key.
FIRST_BIAS, FIRST_TRUST, USUAL_EVIDENCE = -3.0, 0.3, 6.0


@dataclass(frozen=True, eq=False)
class CopyState:
    stored: Pages  # Its values are the tokens' ids.
    suffix: Tensor


torch.export.register_dataclass(CopyState, serialized_type_name="lengthwise.nn.CopyState")


class Lookup(NamedTuple):
    """The last T tokens of some sequences, and all that they may copy."""

    q: Tensor  # [N, H, T, K]
    gates: Tensor  # [N, H, T]: z without the evidence
    stored: Pages
    excess: Tensor  # [N or 1, 1, T]: the log of how many horizons each token sees, or 0


class CopyHead(nn.Module):
    """Its keys come from the input of the model's last layer, which a prompt has to compute anyway.

    Args:
        suffix_match: The tokens that a match starts out by comparing, as in `Attention`.
        horizon: One to three times the training length.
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
        require_positive(num_heads=num_heads, head_dim=head_dim, horizon=horizon)
        self.num_heads, self.head_dim, self.horizon = num_heads, head_dim, horizon
        self.q_proj = projection(hidden_size, num_heads * head_dim)
        start_of(self.q_proj).std = (3 * hidden_size) ** -0.5
        self.k_proj = projection(hidden_size, num_heads * head_dim)
        self.late_q_proj = projection(hidden_size, num_heads * head_dim)
        self.gate_proj = projection(hidden_size, num_heads)
        for layer in (self.k_proj, self.late_q_proj, self.gate_proj):
            start_of(layer).std = 0
        self.suffix = SuffixMatch(suffix_match, num_heads, head_dim)
        self.bias = nn.Parameter(torch.empty(num_heads))
        self.trust = nn.Parameter(torch.empty(num_heads))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.bias, FIRST_BIAS)
        nn.init.constant_(self.trust, FIRST_TRUST)

    def values_per_token(self) -> int:
        return self.num_heads * self.head_dim + 2  # An id has the size of two.

    def forward(
        self, early: Tensor, hidden: Tensor | None, ids: Tensor, state: CopyState | None, call: Call
    ) -> tuple[list[Lookup], CopyState]:
        """A lookup for all rows, or one for each packed document. Without `hidden`, none."""
        early = keep(F.rms_norm(widen(early), early.shape[-1:], eps=EPS).to(early.dtype), call.mask)
        if call.cu_seqlens is None:
            lookup, state = self._extend(early, hidden, ids, call.mask, state, may_overwrite(call))
            return [] if lookup is None else [lookup], state
        lookups, ends = [], []
        for n, (start, end) in enumerate(pairwise(call.cu_seqlens.tolist())):
            tokens = early, hidden, ids, call.mask
            if start == end:  # A masked token stands in for an empty sequence.
                part = (
                    early[:, :1],
                    None,
                    ids[:, :1],
                    torch.zeros_like(ids[:, :1], dtype=torch.bool),
                )
            else:
                part = map_tensors(itemgetter((slice(None), slice(start, end))), tokens)
            lookup, own = self._extend(
                *part, map_tensors(itemgetter(slice(n, n + 1)), state), False
            )
            lookups += [] if lookup is None else [lookup]
            ends.append(own)
        stored = pages.stack([end.stored for end in ends], ragged=True)
        return lookups, CopyState(stored, torch.cat([end.suffix for end in ends]))

    def mixed(self, lookups: list[Lookup], logits: Tensor, kept: slice | Tensor) -> Tensor:
        """The model's log-probabilities, given the output head's logits at the `kept` positions."""
        last_only = isinstance(kept, slice) and len(lookups) == 1
        if last_only:
            lookups = [
                s._replace(
                    q=s.q[:, :, kept], gates=s.gates[:, :, kept], excess=s.excess[:, :, kept]
                )
                for s in lookups
            ]
        parts = [self._copied(lookup, None, logits.shape[-1]) for lookup in lookups]
        copied, log_total = (torch.cat(part, 1) for part in zip(*parts, strict=True))
        if not last_only:
            copied, log_total = copied[:, kept], log_total[:, kept]
        return torch.logaddexp(widen(logits).log_softmax(-1), copied) - log_total

    def odds(self, lookups: list[Lookup], targets: Tensor) -> tuple[Tensor, Tensor]:
        """[B, T] each: log Σₕ exp(zₕ) aₕ(target), and log (1 + Σₕ exp(zₕ))."""
        own = targets.split([lookup.q.shape[2] for lookup in lookups], 1)
        parts = [self._copied(*pair, 1) for pair in zip(lookups, own, strict=True)]
        copied, log_total = (torch.cat(part, 1)[..., 0] for part in zip(*parts, strict=True))
        return copied, log_total

    def _extend(
        self,
        early: Tensor,
        hidden: Tensor | None,
        ids: Tensor,
        mask: Tensor | None,
        state: CopyState | None,
        inplace: bool,
    ) -> tuple[Lookup | None, CopyState]:
        q, k = (split_heads(proj(early), self.num_heads) for proj in (self.q_proj, self.k_proj))
        q, previous, suffix = self.suffix(q, None if state is None else state.suffix, mask)
        k = F.rms_norm(k + previous, k.shape[-1:], eps=EPS)
        new = Page(k.transpose(1, 2), ids.long()[:, None, :, None])
        stored = pages.append(None if state is None else state.stored, new, mask, inplace)
        if hidden is None:
            return None, CopyState(stored, suffix)
        late = split_heads(self.late_q_proj(hidden), self.num_heads)
        q = (q * QUERY_GAIN + late * self.head_dim**0.5) / self.head_dim
        gates = widen(self.gate_proj(hidden)) + self.bias
        if stored.real is None:
            seen = torch.arange(stored.size - q.shape[1], stored.size, device=q.device)[None] + 1
        else:
            seen = stored.real.cumsum(1)[:, -q.shape[1] :]
        excess = (seen.to(gates.dtype) / self.horizon).clamp(min=1).log()[:, None]
        return Lookup(q.transpose(1, 2), gates.mT, stored, excess), CopyState(stored, suffix)

    def _copied(self, lookup: Lookup, targets: Tensor | None, size: int) -> tuple[Tensor, Tensor]:
        """`odds` for one lookup: [N, T, 1] of the targets, or without them [N, T, size] of all."""
        sums = RunningSums()
        for block, weights, highest in pages.weighed(
            lookup.q, lookup.stored, lookup.q.shape[2], least=size
        ):
            ids = block.values.mT  # [N, 1, 1, S]
            if targets is None:
                share = weights.new_zeros(*weights.shape[:3], size).scatter_add_(
                    3, ids.expand_as(weights), weights
                )
            else:
                share = (weights * (ids == targets[:, None, :, None])).sum(-1, keepdim=True)
            sums.add(share, weights, highest)
        assert sums.highest is not None
        evidence = sums.highest + sums.mass.log() - lookup.excess[..., None] - USUAL_EVIDENCE
        z = lookup.gates[..., None] + self.trust[:, None, None] * evidence
        top = z.detach().amax(1)
        copied = (sums.total * ((z - top[:, None]).exp() / sums.mass)).sum(1)
        log_copied = copied.clamp(min=torch.finfo(copied.dtype).tiny ** 0.5).log() + top
        return log_copied, F.softplus(z.logsumexp(1))
