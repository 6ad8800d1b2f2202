"""The CCQ paper's probe: do a needle's keys avoid the directions in which keys vary most?

A key's alignment is the share of |k − μ|² that lies in the top eigenvectors of the covariance. Keys
are unit vectors, and μ and the covariance are over the haystack with its needle.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import product

import numpy as np
import torch
from torch import Tensor

from lengthwise.evaluate import keys
from lengthwise.evaluate.haystack import Haystack, Prompt
from lengthwise.ops.precision import unit
from lengthwise.progress import track
from lengthwise.runs import intervals
from lengthwise.runs.results import Condition, Score

TASK = "geometry"
RANK = 16
LENGTHS = [1024]
EXAMPLES = 20


def prompts(
    haystack: Haystack, lengths: list[int], depths: list[float], limit: int | None
) -> Iterator[Prompt]:
    for length, index in product(lengths, range(limit or EXAMPLES)):
        haystack.reader.check_length(length)
        yield haystack.prompt("number", length, depths[index % len(depths)], index)


def score(
    haystack: Haystack, lengths: list[int], depths: list[float], limit: int | None
) -> list[Score]:
    """Each figure for each head, and for each layer as the mean of its heads."""
    found: dict[tuple[int, int, str, str], list[list[float]]] = defaultdict(list)
    with track(TASK, sum(lengths) * (limit or EXAMPLES)) as advance:
        for prompt in prompts(haystack, lengths, depths, limit):
            for number, layer in keys.record(haystack.reader, prompt.tokens).items():
                for (metric, which), by_head in measure(layer, prompt).items():
                    found[len(prompt.tokens), number, metric, which].append(by_head.tolist())
            advance(len(prompt.tokens), "")

    scores = []
    for (length, number, metric, which), examples in found.items():
        values = np.array(examples)
        for head, column in enumerate([values.mean(1), *values.T]):
            parts: Condition = {"keys": which, "layer": number, "head": head}
            condition = {name: part for name, part in parts.items() if part}
            figures = intervals.mean(column)._asdict()
            scores.append(
                Score(
                    task=TASK,
                    metric=metric,
                    length=length,
                    condition=condition,
                    n=len(column),
                    **figures,
                )
            )
    return scores


def measure(layer: keys.Layer, prompt: Prompt) -> dict[tuple[str, str], Tensor]:
    """One prompt's figures for each head, by metric and by which keys they are of."""
    assert layer.keys is not None
    unit_keys, groups = unit(layer.keys.cpu().double()), _groups(prompt)
    shares = alignments(unit_keys, prompt.text)
    means = {name: shares[places].mean(0) for name, places in groups.items() if places}
    found = {("alignment", name): mean for name, mean in means.items()}
    for name in ("unique", "span"):
        if name in means:
            found["alignment_gap", name] = means[name] - means["distractor"]
    if layer.strengths is not None and layer.queries is not None:
        apart = unit_keys[list(prompt.answer)].mean(0) - unit_keys[groups["distractor"]].mean(0)
        before, after = ((query.cpu() * apart).sum(-1) for query in layer.queries)
        found["strength", ""] = layer.strengths.mean(0)
        found["margin", ""], found["margin_change", ""] = before, after - before
    return found


def alignments(unit_keys: Tensor, text: range) -> Tensor:
    """[T, H], for keys [T, H, K]. Heads of under 32 channels use half their eigenvectors."""
    centred = unit_keys - unit_keys[text.start : text.stop].mean(0)
    inside = centred[text.start : text.stop]
    vectors = torch.linalg.eigh(torch.einsum("thk,thl->hkl", inside, inside)).eigenvectors
    top = vectors[..., -max(1, min(RANK, unit_keys.shape[-1] // 2)) :]
    along = torch.einsum("thk,hkr->thr", centred, top).square().sum(-1)
    return along / centred.square().sum(-1).clamp(min=1e-30)


def _groups(prompt: Prompt) -> dict[str, list[int]]:
    """Rare distractors are the control: like a needle's unique tokens, they occur once."""
    counts = Counter(prompt.tokens[at] for at in prompt.text)
    once = {at for at in prompt.text if counts[prompt.tokens[at]] == 1}
    others = [at for at in prompt.text if at not in prompt.needle]
    return {
        "unique": [at for at in prompt.needle if at in once],
        "span": list(prompt.needle),
        "distractor": others,
        "rare distractor": [at for at in others if at in once],
    }
