"""Accuracy by length on a task that asks questions, on fresh examples with one query each."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lengthwise.data.batches import generator
from lengthwise.data.source import Source
from lengthwise.data.tasks.questions import Questions, QuestionTask
from lengthwise.evaluate.evaluator import Evaluator, Request, Work
from lengthwise.evaluate.streaming import feed, rows_per_call
from lengthwise.evaluate.targets import EXAMPLES, VALIDATION_EXAMPLES
from lengthwise.models import LengthwiseCache, LengthwiseForCausalLM
from lengthwise.progress import track
from lengthwise.runs import intervals
from lengthwise.runs.legend import Metric, label
from lengthwise.runs.results import Score


class Answers(Evaluator):
    def tasks(self, request: Request) -> list[str]:
        data = request.data
        return [data.task] if data is not None and data.evaluator == "answers" else []

    def plan(self, task: str, request: Request) -> list[Work]:
        assert isinstance(request.data, QuestionTask)
        return [
            Work(
                {},
                partial(score, request.model, request.data, request.task_lengths(), request.limit),
            )
        ]

    def describe(self, task: str, metric: str) -> Metric:
        joint = "Both answers are right. The recall follows the model's own sum."
        explanation = joint if metric == "joint_accuracy" else ""
        return Metric(label=label(metric), better="higher", scale="share", explanation=explanation)

    def validate(
        self, model: Any, source: Source, length: int, seed: int, step: int
    ) -> dict[str, float]:
        assert isinstance(source, QuestionTask)
        hits: Counter[str] = Counter()
        rng = generator("validation", seed, step)
        for examples in batches(source, rng, length, VALIDATION_EXAMPLES):
            hits.update(_hits(model, examples))
        return {metric: hits[metric] / VALIDATION_EXAMPLES for metric in source.metrics}


def score(
    model: LengthwiseForCausalLM, task: QuestionTask, lengths: list[int], limit: int | None = None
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


def batches(
    task: QuestionTask, rng: np.random.Generator, length: int, count: int
) -> Iterator[Questions]:
    rows = rows_per_call(length)
    for first in range(0, count, rows):
        yield task.ask(rng, min(rows, count - first), length, queries=1)


@torch.inference_mode()
def answer(model: LengthwiseForCausalLM, examples: Questions) -> Tensor:
    """The examples' tokens with the model's own answers in place. It never sees a right one."""
    tokens, cache = examples.tokens.clone(), LengthwiseCache()
    for _, position in examples.answers:
        tokens[:, position] = (
            feed(model, tokens[:, cache.length : position], cache).argmax(-1).cpu()
        )
    return tokens


def _hits(model: LengthwiseForCausalLM, examples: Questions) -> dict[str, int]:
    right = answer(model, examples) == examples.tokens
    hits = {
        f"{kind}_accuracy": int(right[:, position].sum()) for kind, position in examples.answers
    }
    return {"joint_accuracy": int(right.all(1).sum()), **hits}
