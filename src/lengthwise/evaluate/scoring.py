"""From the names of tasks to labelled scores, through the evaluators."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import torch

from lengthwise import hardware
from lengthwise.errors import UserError, suggest
from lengthwise.evaluate import subject
from lengthwise.evaluate.evaluator import Evaluator, Request, Work
from lengthwise.evaluate.table import EVALUATORS
from lengthwise.files import absolute, short_digest
from lengthwise.progress import note
from lengthwise.report import page
from lengthwise.runs import results
from lengthwise.runs.folder import RunFolder
from lengthwise.runs.results import Condition, Score


class Part(NamedTuple):
    evaluator: Evaluator
    work: Work
    of: dict[str, str]  # its data and its sample


Plan = list[Part]


@dataclass(frozen=True)
class Labels:
    """What every score of one model under one condition carries."""

    arm: str
    seed: int | None
    condition: Condition
    weights: str
    dtype: torch.dtype
    learnt: bool | None = None

    def among(self, folder: RunFolder, source: str) -> Self:
        """A second model called `final` is called `B/final`, after the folder that holds it."""
        held = {
            (s.arm, s.of.get("weights"))
            for s in results.read(folder.results)
            if s.seed == self.seed
        }
        if self.seed is None and (self.arm, self.weights) not in held and self.arm in dict(held):
            return replace(self, arm=f"{Path(absolute(source)).parent.name}/{self.arm}")
        return self


def plan(names: Iterable[str], request: Request) -> Plan:
    """Check all that was asked for, before any of it runs."""
    as_trained = request
    if request.data is not None and request.task_settings:
        request = replace(request, data=request.data.changed(request.task_settings, "changes"))
    offered: dict[str, tuple[Evaluator, list[str]]] = {}
    for evaluator in (EVALUATORS.find(name)() for name in EVALUATORS):
        own = evaluator.tasks(request)
        offered |= {task: (evaluator, [task]) for task in own}
        offered |= {suite: (evaluator, tasks) for suite, tasks in evaluator.suites.items() if own}
    chosen: dict[str, Evaluator] = {}
    for name in names:
        if name not in offered:
            raise UserError(f"This model cannot be scored on {name!r}. {suggest(name, offered)}")
        evaluator, tasks = offered[name]
        chosen |= dict.fromkeys(tasks, evaluator)
    by_length = [evaluator.by_length for evaluator in chosen.values()]
    if request.lengths and not any(by_length):
        raise UserError("These tasks have their own lengths. To cap them: `max_length=N`.")
    if request.options.max_length and all(by_length):
        raise UserError("max_length caps only lm-eval's tasks. These take `lengths`.")
    changed = _as_condition(request)
    return [
        Part(
            evaluator,
            work._replace(condition={**work.condition, **changed}),
            _read_by(work, as_trained),
        )
        for task, evaluator in chosen.items()
        for work in evaluator.plan(task, request)
    ]


def _as_condition(request: Request) -> Condition:
    """The settings of the task that were changed, as the task has understood them."""
    if request.data is None:
        return {}
    values = request.data.model_dump(mode="json", include=set(request.task_settings))
    return {
        key: value if isinstance(value, int | float | str) else json.dumps(value)
        for key, value in values.items()
    }


def score_saved(folder: RunFolder, request: Request, planned: Plan, labels: Labels) -> list[Score]:
    """Score a saved model into a folder, which may be its run's, and rewrite the report there."""
    model, options, dtype = request.model, request.options, labels.dtype
    machine = subject.describe(model, dtype, options.backend)
    with options.applied(model), folder.locked(), hardware.autocast(model.device, dtype):
        if folder.members():
            raise UserError(
                f"{folder.path} holds a study. Score into one of its runs, or elsewhere."
            )
        results.read(folder.results)  # A damaged file is refused before the work, not after.
        if not folder.read_info():
            unit = "tokens" if request.data is None else request.data.unit
            folder.update_info(arm=labels.arm, unit=unit, **machine)
        scores = score_into(folder, planned, labels)
        note(f"Report: {page.update(folder)}")
    return scores


def score_into(folder: RunFolder, planned: Plan, labels: Labels) -> list[Score]:
    """Add each part's scores to the folder's results as soon as it is done."""
    scores: list[Score] = []
    summaries: dict[tuple[object, ...], Score] = {}
    for part in planned:
        evaluator, new = part.evaluator, list(_labelled(part, labels))
        known = Score.merged(results.read(folder.results), new)
        means = [_described(s, evaluator) for s in evaluator.summaries(known, new)]
        results.add(folder.results, [*new, *means])
        scores += new
        summaries |= {mean.identity: mean for mean in means}
    return [*scores, *summaries.values()]


def _read_by(work: Work, request: Request) -> dict[str, str]:
    corpus = request.corpora.get(str(work.condition.get("corpus")))
    generated = request.data is not None and not request.data.reads_text and work.data is None
    task = (
        request.data.model_dump(mode="json", exclude={"queries"}, exclude_defaults=True)
        if request.data and generated
        else None
    )
    limit = "" if request.limit is None else f"limit {request.limit}"
    return {
        "data": short_digest([corpus and corpus.origin, None if corpus else task, work.data]),
        "sample": ", ".join(filter(None, [limit, work.sample])) or "whole",
    }


def _labelled(part: Part, labels: Labels) -> Iterator[Score]:
    of = {
        "weights": labels.weights,
        **part.of,
        "settings": str(labels.dtype).removeprefix("torch."),
    }
    for score in part.work.run():
        condition = {**part.work.condition, **labels.condition, **score.condition}
        run = {"arm": labels.arm, "seed": labels.seed, "learnt": labels.learnt}
        labelled = score.model_copy(update={**run, "condition": condition, "of": of})
        yield _described(labelled, part.evaluator)


def _described(score: Score, evaluator: Evaluator) -> Score:
    return score.model_copy(update={"meaning": evaluator.describe(score.task, score.metric)})
