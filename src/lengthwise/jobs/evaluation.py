"""``lengthwise eval``."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from lengthwise import hardware
from lengthwise.data.task import Task
from lengthwise.data.tokenizer import load_tokenizer
from lengthwise.errors import UserError, suggest
from lengthwise.evaluate import perplexity
from lengthwise.evaluate.benchmarks import AVERAGED, averages
from lengthwise.evaluate.reader import TextReader
from lengthwise.evaluate.settings import EvalOptions, EvalSettings
from lengthwise.files import PathLike, path_list
from lengthwise.jobs import scoring
from lengthwise.jobs.reporting import report
from lengthwise.jobs.text_tasks import TextTasks, Work
from lengthwise.models import LengthwiseForCausalLM
from lengthwise.models.loading import locate
from lengthwise.progress import note
from lengthwise.recipe.loading import load
from lengthwise.runs import results
from lengthwise.runs.folder import RunFolder
from lengthwise.runs.results import Score
from lengthwise.settings import validate

Corpora = PathLike | Iterable[PathLike] | Mapping[str, PathLike]


def evaluate(
    model: PathLike,
    *,
    tasks: str | Iterable[str] = (),
    data: Corpora = (),
    benchmarks: PathLike | None = None,
    lengths: Iterable[int] | None = None,
    limit: int | None = None,
    changes: Mapping[str, Any] | None = None,
    out: PathLike | None = None,
) -> list[Score]:
    """Score a model by length, add the scores to a folder's results, and rewrite its report.

    Args:
        model: A run folder, a model folder or a Hub name, of ours or any transformers causal LM.
        tasks: Those of docs/evaluation.md. Defaults to the kind that the model was trained on.
        data: Text to score or to hide needles in: paths, ``NAME=PATH``, or a mapping of names to
            paths. The name of a LongBench task stands for its documents.
        benchmarks: A folder of ``<lm-eval task>/<split>.jsonl``, used instead of the Hub.
        lengths: Each task has its default.
        limit: Examples of each task, at each length and depth. For perplexity, longest windows.
        changes: Test-time changes, such as ``{"ccq": False}``.
        out: Defaults to the run folder, or else to ``runs/eval-<name>``.
    """
    options = validate(EvalOptions, changes or {})
    asked = validate(EvalSettings, {"lengths": lengths and list(lengths), "limit": limit})
    source = locate(os.fspath(model))
    run = RunFolder(Path(source).resolve().parent)
    in_run = run.recipe.is_file() and run.model == Path(source).resolve()
    recipe = load(run.recipe) if in_run else None
    net, dtype = scoring.open_model(source, options)
    machine = scoring.describe(net, dtype, options.backend)

    given = sorted(set(asked.lengths)) if asked.lengths else None
    trained = machine["training_length"]
    usual = (recipe and recipe.eval_lengths) or (trained and asked.lengths_for(trained))
    tasks, corpora = [tasks] if isinstance(tasks, str) else list(tasks), _named(data)
    if recipe and isinstance(recipe.data, Task):
        if corpora or benchmarks:
            raise UserError(
                f"This model knows the generated task {recipe.data.task}, not text: drop "
                f"{'--data' if corpora else '--benchmarks'}."
            )
        work = _generated(net, recipe.data, recipe.training_length, tasks, given or usual, limit)
    else:
        reader = TextReader(net, load_tokenizer(source))
        scoring.check_vocabulary(net, reader.encoder.vocab_size)
        local = None if benchmarks is None else Path(benchmarks)
        usual = usual or perplexity.PAPER_LENGTHS
        work = TextTasks(reader, corpora, local, given, usual, limit, options).plan(tasks)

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
            # A suite's tasks may have been scored by several commands.
            merged = {s.identity: s for s in [*results.read(folder.results), *scores]}
            means = averages(list(merged.values()))
            results.add(folder.results, [*scores, *means])
        tasks_run = {score.task for score in scores}
        scores += [mean for mean in means if tasks_run & AVERAGED[mean.task].keys()]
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


def _generated(
    model: LengthwiseForCausalLM,
    own: Task,
    training_length: int,
    tasks: list[str],
    lengths: list[int],
    limit: int | None,
) -> list[Work]:
    """Check all that was asked for, before any of it runs."""
    jobs = scoring.generated(model, own, training_length, lengths, limit)
    for task in tasks:
        if task not in jobs:
            raise UserError(f"This model cannot be scored on {task!r}. {suggest(task, jobs)}")
    for length in lengths:
        own.check_length(length)
    return [({}, jobs[task]) for task in dict.fromkeys(tasks or [own.task])]
