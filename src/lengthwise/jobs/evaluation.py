"""``lengthwise eval``."""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from lengthwise import hardware
from lengthwise.data.documents import TextFiles
from lengthwise.data.task import Task
from lengthwise.data.text import prepare_scored
from lengthwise.data.tokenizer import Encoder, load_tokenizer
from lengthwise.errors import UserError, suggest
from lengthwise.evaluate import accuracy, perplexity, probes
from lengthwise.evaluate.settings import EvalSettings, Options
from lengthwise.files import PathLike, path_list
from lengthwise.jobs import scoring
from lengthwise.jobs.reporting import report
from lengthwise.models import LengthwiseForCausalLM
from lengthwise.models.loading import locate
from lengthwise.progress import note
from lengthwise.recipe.loading import load
from lengthwise.recipe.schema import Recipe
from lengthwise.runs import results
from lengthwise.runs.folder import RunFolder
from lengthwise.runs.results import Condition, Score
from lengthwise.settings import validate

Corpora = PathLike | Iterable[PathLike] | Mapping[str, PathLike]
# What a piece of work adds to the condition, and the work itself.
Work = tuple[Condition, Callable[[], list[Score]]]


def evaluate(
    model: PathLike,
    *,
    tasks: str | Iterable[str] = (),
    data: Corpora = (),
    lengths: Iterable[int] | None = None,
    limit: int | None = None,
    changes: Mapping[str, Any] | None = None,
    out: PathLike | None = None,
) -> list[Score]:
    """Score a model by length, add the scores to a folder's results, and rewrite its report.

    Args:
        model: A run folder, a model folder or a Hub name.
        tasks: "perplexity", the generated task that the run was trained on, or "probes".
            Defaults to the kind that the model was trained on.
        data: The text for perplexity: paths, ``NAME=PATH``, or a mapping of names to paths.
        lengths: Defaults to the recipe's, or to 1, 2, 4 and 8 times the training length.
        limit: Examples at each length, or for perplexity, windows of the longest length.
        changes: Test-time changes, such as ``{"ccq": False}``.
        out: Defaults to the run folder, or else to ``runs/eval-<name>``.
    """
    options = validate(Options, changes or {})
    asked = validate(EvalSettings, {"lengths": lengths and list(lengths), "limit": limit})
    source = locate(os.fspath(model))
    run = RunFolder(Path(source).resolve().parent)
    in_run = run.recipe.is_file() and run.model == Path(source).resolve()
    recipe = load(run.recipe) if in_run else None
    net, dtype = scoring.open_model(source, options)
    machine = scoring.describe(net, dtype, options.backend)

    if asked.lengths:
        lengths = sorted(set(asked.lengths))
    elif trained := net.config.training_length:
        lengths = (recipe and recipe.eval_lengths) or asked.lengths_for(trained)
    else:
        raise UserError("This model does not record its training length. Pass --lengths.")
    tasks = [tasks] if isinstance(tasks, str) else list(tasks)
    work = _plan(net, source, recipe, tasks, _named(data), lengths, limit)

    arm, seed = (recipe.label, recipe.seed) if recipe else (Path(source).name, None)
    folder = RunFolder(out or (run.path if recipe else Path("runs", f"eval-{arm}")))
    scores = []
    with folder.locked(), options.applied(net), hardware.autocast(net.device, dtype):
        if folder.members():
            raise UserError(
                f"{folder.path} holds a study. Score into one of its runs, or elsewhere."
            )
        results.read(folder.results)  # A damaged file is refused before the work, not after.
        if not folder.read_info():
            folder.update_info(arm=arm, unit=recipe.data.unit if recipe else "tokens", **machine)
        for condition, score in work:
            scores += scoring.label(score(), arm, seed, {**condition, **options.condition})
            results.add(folder.results, scores)
        note(f"Report: {report(folder.path)}")
    return scores


def _named(data: Corpora) -> dict[str, Path]:
    if isinstance(data, Mapping):
        return {name: Path(path) for name, path in data.items()}
    corpora = {}
    for entry in path_list(data):
        name, equals, path = entry.partition("=")
        if not equals or Path(entry).exists():
            name, path = Path(entry).resolve().name, entry
        if name in corpora:
            raise UserError(f"Two corpora are called {name!r}. Name them: --data NAME=PATH.")
        corpora[name] = Path(path)
    return corpora


def _plan(
    model: LengthwiseForCausalLM,
    source: str,
    recipe: Recipe | None,
    tasks: list[str],
    corpora: dict[str, Path],
    lengths: list[int],
    limit: int | None,
) -> list[Work]:
    """Check all that was asked for, before any of it runs."""
    own = recipe.data if recipe and isinstance(recipe.data, Task) else None
    known = ["perplexity"] if own is None else [own.task, *["probes"] * probes.applies(own)]
    for task in tasks:
        if task not in known:
            raise UserError(f"This model cannot be scored on {task!r}. {suggest(task, known)}")
    if recipe and own:
        if corpora:
            raise UserError(
                f"This model knows the generated task {own.task}, not text: drop --data."
            )
        for length in lengths:
            own.check_length(length)
        jobs = {
            own.task: partial(accuracy.score, model, own, lengths, limit),
            "probes": partial(probes.score, model, own, lengths, recipe.training_length, limit),
        }
        return [({}, jobs[task]) for task in dict.fromkeys(tasks or [own.task])]

    if not corpora:
        raise UserError("Perplexity needs text. Pass --data with a text file or a folder.")
    encoder = Encoder(load_tokenizer(source))
    scoring.check_vocabulary(model, encoder.vocab_size)
    shards = {
        name: prepare_scored(TextFiles.find([path]), encoder) for name, path in corpora.items()
    }
    return [
        ({"corpus": name}, partial(perplexity.score, model, text, lengths, limit))
        for name, text in shards.items()
    ]
