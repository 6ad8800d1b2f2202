"""Accuracy by length on a generated task, on fresh examples with one query each."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from lengthwise.data.batches import generator
from lengthwise.data.task import Examples, Task
from lengthwise.evaluate.streaming import feed, rows_per_call
from lengthwise.models import LengthwiseCache, LengthwiseForCausalLM
from lengthwise.progress import track
from lengthwise.runs import intervals
from lengthwise.runs.results import Score

EXAMPLES = 1000
VALIDATION_EXAMPLES = 256


def score(
    model: LengthwiseForCausalLM, task: Task, lengths: list[int], limit: int | None = None
) -> list[Score]:
    """Every model meets the same examples, from a stream that training never draws from."""
    count, scores = limit or EXAMPLES, []
    with track("Scoring", count * sum(lengths)) as advance:
        for length in lengths:
            hits: Counter[str] = Counter()
            for examples in batches(task, generator("test", 0, length), length, count):
                hits.update(_hits(model, examples))
                advance(len(examples.tokens) * length, f"length {length:,}")
            for metric in task.metrics:
                estimate = intervals.proportion(hits[metric], count)._asdict()
                scores.append(
                    Score(task=task.task, metric=metric, length=length, n=count, **estimate)
                )
    return scores


def validate(
    model: LengthwiseForCausalLM, task: Task, length: int, seed: int, step: int
) -> dict[str, float]:
    hits: Counter[str] = Counter()
    for examples in batches(task, generator("validation", seed, step), length, VALIDATION_EXAMPLES):
        hits.update(_hits(model, examples))
    return {metric: hits[metric] / VALIDATION_EXAMPLES for metric in task.metrics}


def batches(task: Task, rng: np.random.Generator, length: int, count: int) -> Iterator[Examples]:
    rows = rows_per_call(length)
    for first in range(0, count, rows):
        yield task.draw(rng, min(rows, count - first), length, queries=1)


@torch.inference_mode()
def answer(model: LengthwiseForCausalLM, examples: Examples) -> Tensor:
    """The examples' tokens with the model's own answers in place. It never sees a right one."""
    tokens, cache = examples.tokens.clone(), LengthwiseCache()
    for _, position in examples.answers:
        tokens[:, position] = (
            feed(model, tokens[:, cache.length : position], cache).argmax(-1).cpu()
        )
    return tokens


def _hits(model: LengthwiseForCausalLM, examples: Examples) -> dict[str, int]:
    right = answer(model, examples) == examples.tokens
    hits = {
        f"{kind}_accuracy": int(right[:, position].sum()) for kind, position in examples.answers
    }
    return {"joint_accuracy": int(right.all(1).sum()), **hits}
