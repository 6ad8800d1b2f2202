"""Perplexity and bits per byte by length.

At length L each document is cut into windows of L tokens, each read from an empty state, so every
token is scored once. Longer windows have fewer cold starts, and would score better even if context
were useless. So the same targets, the last tokens of each longest window, are also scored under
each length of context.
"""

import math
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from lengthwise.data.batches import IGNORE
from lengthwise.data.shards import Shards
from lengthwise.errors import UserError
from lengthwise.evaluate.streaming import PIECE, rows_per_call
from lengthwise.models import LengthwiseCache, LengthwiseForCausalLM
from lengthwise.models.loss import rows_per_block
from lengthwise.ops.precision import widen
from lengthwise.progress import Advance, note, track
from lengthwise.runs import intervals
from lengthwise.runs.intervals import Estimate
from lengthwise.runs.results import Condition, Score

VALIDATION_WINDOWS = 32
Numbers = NDArray[np.float64]


class TooShortError(UserError):
    def __init__(self, longest: int, lengths: list[int]) -> None:
        super().__init__(
            f"The longest document has {longest:,} tokens, too few for the lengths {lengths}. "
            "Use shorter lengths or longer documents."
        )
        self.longest = longest


class Window(NamedTuple):
    """Reads the tokens from `start` up to `end`, and predicts the one after each."""

    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start

    def cut(self, length: int) -> list["Window"]:
        return [Window(s, min(s + length, self.end)) for s in range(self.start, self.end, length)]

    def tail(self, length: int) -> "Window":
        return Window(self.end - length, self.end)


def score(
    model: LengthwiseForCausalLM, shards: Shards, lengths: list[int], limit: int | None = None
) -> list[Score]:
    """Scores at each length that a document reaches. `limit` samples the longest windows."""
    documents = _documents(shards)
    longest = max(document.size for document in documents)
    if skipped := [length for length in lengths if length > longest]:
        if len(skipped) == len(lengths):
            raise TooShortError(longest, lengths)
        note(f"Leaving out the lengths {skipped}: the longest document has {longest:,} tokens.")
    lengths = sorted(set(lengths) - set(skipped))
    stride, span = lengths[-1], max(1, lengths[0] // 2)
    full = [w for w in _cut(documents, stride) if w.size == stride]
    if limit is not None:
        documents = full = _sample(full, limit)

    cuts = {length: _cut(documents, length) for length in lengths}
    contexts = {length: [window.tail(length) for window in full] for length in lengths}
    wanted = {w for groups in (cuts, contexts) for windows in groups.values() for w in windows}
    with track("Scoring", sum(window.size for window in wanted)) as advance:
        losses = _losses(model, shards, wanted, span, advance)

    scores = []
    for length, windows in cuts.items():
        estimates = _estimates(np.array([losses[w][0] for w in windows]), windows, shards)
        scores += _rows(estimates, length, windows, {})
    if len(lengths) > 1:
        targets = [window.tail(span) for window in full]
        tails = {length: np.array([losses[w][1] for w in contexts[length]]) for length in lengths}
        for length, nats in tails.items():
            estimates = {
                f"same_target_{k}": e for k, e in _estimates(nats, targets, shards).items()
            }
            saved = tails[lengths[0]] - nats
            estimates["context_gain"] = intervals.ratio(
                saved / math.log(2), _bytes(targets, shards)
            )
            scores += _rows(estimates, length, targets, {"span": span, "stride": stride})
    return scores


def validate(model: LengthwiseForCausalLM, shards: Shards, length: int) -> dict[str, float]:
    """A quick score on the same few windows each time."""
    windows = _sample(_cut(_documents(shards), length), VALIDATION_WINDOWS)
    losses = _losses(model, shards, windows, 1, lambda amount, status: None)
    estimates = _estimates(np.array([losses[w][0] for w in windows]), windows, shards)
    return {metric: estimate.value for metric, estimate in estimates.items()}


def _documents(shards: Shards) -> list[Window]:
    """The start token is read and not predicted. The end token is neither."""
    return [Window(start, end - 2) for start, end in pairwise(shards.offsets.tolist())]


def _cut(documents: list[Window], length: int) -> list[Window]:
    return [window for document in documents for window in document.cut(length)]


def _sample(windows: list[Window], count: int) -> list[Window]:
    count = min(count, len(windows))
    return [windows[(2 * i + 1) * len(windows) // (2 * count)] for i in range(count)]


def _bytes(windows: list[Window], shards: Shards) -> Numbers:
    return np.array([shards.bytes[w.start + 1 : w.end + 1].sum() for w in windows], np.float64)


def _estimates(nats: Numbers, windows: list[Window], shards: Shards) -> dict[str, Estimate]:
    value, low, high = intervals.ratio(nats, [window.size for window in windows])
    with np.errstate(over="ignore"):
        bounds = [None if bound is None else float(np.exp(bound)) for bound in (low, high)]
        perplexity = Estimate(float(np.exp(value)), *bounds)
    bits = intervals.ratio(nats / math.log(2), _bytes(windows, shards))
    return {"perplexity": perplexity, "bits_per_byte": bits}


def _rows(
    estimates: dict[str, Estimate], length: int, windows: list[Window], condition: Condition
) -> list[Score]:
    n = sum(window.size for window in windows)
    return [
        Score(task="perplexity", metric=k, length=length, condition=condition, n=n, **e._asdict())
        for k, e in estimates.items()
    ]


@torch.inference_mode()
def _losses(
    model: LengthwiseForCausalLM,
    shards: Shards,
    windows: Iterable[Window],
    span: int,
    advance: Advance,
) -> dict[Window, list[float]]:
    """Each window's summed loss in nats, and that of its last `span` targets."""
    waiting = sorted(windows, key=lambda w: (w.size, w.start))
    losses: dict[Window, list[float]] = {}
    while waiting:
        longest = waiting[-1].size
        # Shorter rows are padded at their end, where causality makes it harmless.
        group = [w for w in waiting[-rows_per_call(longest) :] if 2 * w.size > longest]
        del waiting[-len(group) :]
        starts, ends = np.array(group).T[..., None]
        cache, sums = LengthwiseCache(), torch.zeros(len(group), 2, dtype=torch.float64)
        for first in range(0, longest, PIECE):
            positions = starts + np.arange(first, min(first + PIECE, longest))
            real = positions < ends
            inputs = shards.tokens[positions * real].astype(np.int64)
            targets = np.where(real, shards.tokens[positions * real + 1].astype(np.int64), IGNORE)
            nats = _token_losses(model, torch.from_numpy(inputs), torch.from_numpy(targets), cache)
            sums[:, 0] += nats.sum(1)
            sums[:, 1] += (nats * torch.from_numpy(positions >= ends - span)).sum(1)
            advance(int(real.sum()), "")
        losses.update(zip(group, sums.tolist(), strict=True))
    return losses


def _token_losses(
    model: LengthwiseForCausalLM, inputs: Tensor, targets: Tensor, cache: LengthwiseCache
) -> Tensor:
    hidden = model.model(inputs.to(model.device), cache=cache).last_hidden_state.flatten(0, 1)
    rows = rows_per_block(model.config.vocab_size, model.device)
    blocks = zip(hidden.split(rows), targets.to(model.device).flatten().split(rows), strict=True)
    nats = [F.cross_entropy(widen(model.lm_head(x)), y, reduction="none") for x, y in blocks]
    return torch.cat(nats).view(inputs.shape).cpu().double()
