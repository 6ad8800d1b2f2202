"""From the names of tasks to labelled scores, through the evaluators."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch

from lengthwise import hardware
from lengthwise.errors import UserError, suggest
from lengthwise.evaluate import subject
from lengthwise.evaluate.evaluator import Evaluator, Request, Work
from lengthwise.evaluate.table import EVALUATORS
from lengthwise.progress import note
from lengthwise.report import page
from lengthwise.runs import results
from lengthwise.runs.folder import RunFolder
from lengthwise.runs.results import Condition, Score

Plan = list[tuple[Evaluator, Work]]


@dataclass(frozen=True)
class Labels:
    """What every score of one model under one condition carries."""

    arm: str
    seed: int | None
    condition: Condition


def plan(names: Iterable[str], request: Request) -> Plan:
    """Check all that was asked for, before any of it runs."""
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
    return [
        (evaluator, work)
        for task, evaluator in chosen.items()
        for work in evaluator.plan(task, request)
    ]


def score_saved(
    folder: RunFolder, request: Request, dtype: torch.dtype, planned: Plan, labels: Labels
) -> list[Score]:
    """Score a saved model into a folder, which may be its run's, and rewrite the report there."""
    model, options = request.model, request.options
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
    for evaluator, work in planned:
        new = list(_labelled(work, labels, evaluator))
        known = {score.identity: score for score in [*results.read(folder.results), *new]}
        means = [_described(s, evaluator) for s in evaluator.summaries([*known.values()], new)]
        results.add(folder.results, [*new, *means])
        scores += new
        summaries |= {mean.identity: mean for mean in means}
    return [*scores, *summaries.values()]


def _labelled(work: Work, labels: Labels, evaluator: Evaluator) -> Iterator[Score]:
    for score in work.run():
        condition = {**work.condition, **labels.condition, **score.condition}
        named = {"arm": labels.arm, "seed": labels.seed, "condition": condition}
        yield _described(score.model_copy(update=named), evaluator)


def _described(score: Score, evaluator: Evaluator) -> Score:
    return score.model_copy(update={"meaning": evaluator.describe(score.task, score.metric)})
