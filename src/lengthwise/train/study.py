"""A study: many runs side by side, under one folder and one report."""

from collections.abc import Callable
from concurrent.futures import Executor, Future, wait
from pathlib import Path

from lengthwise.data.source import Source
from lengthwise.errors import StudyError, UserError, first_line
from lengthwise.files import write_text
from lengthwise.models.saved import locate
from lengthwise.progress import note, track
from lengthwise.recipe.loading import load_stored
from lengthwise.recipe.schema import Recipe
from lengthwise.report import page
from lengthwise.runs import metrics, results, sweeps
from lengthwise.runs.folder import RunFolder
from lengthwise.runs.results import Score
from lengthwise.train import executors, identity, member, ranks
from lengthwise.train.run import check_memory

SECONDS_BETWEEN_POLLS = 0.2


def run_study(recipes: list[Recipe], top: RunFolder, workers: int | None) -> None:
    if ranks.count() > 1:
        raise UserError("A study starts its own processes. Under torchrun, use: train RECIPE:ARM")
    if workers is not None and workers < 1:
        raise UserError(f"`workers` must be at least 1, got {workers}.")
    with top.locked():
        if top.info.exists() or top.recipe.exists() or (top.results.exists() and not top.members()):
            raise UserError(f"{top.path} holds a single run or its scores. Choose another `out`.")
        members = _checked(recipes, top)
        to_go = [recipe for folder, recipe in members.items() if not _done(folder, recipe)]
        executor, workers = executors.choose(to_go or recipes[:1], top, workers)
        with executor:
            pending = {run: recipe for run, recipe in members.items() if _claim(run, recipe)}
            note(
                f"{len(pending)} of {len(members)} runs to go, {workers} at a time, in {top.path}."
            )
            failures = run_all(pending, executor)
        for folder, cause in failures.items():
            folder.update_info(error=cause)
        collect(top)
        reported = {folder.path for folder in sweeps.reported(top)}
    # A point of a sweep may well diverge. That is no failure while its arm has a better one.
    if failed := [folder for folder in failures if folder.path in reported]:
        raise StudyError(
            f"{len(failed)} of {len(members)} runs failed; see {failed[0].log}. "
            f"The rest are in {top.report}."
        )


def collect(top: RunFolder) -> None:
    """Write the study's results and report from those of its runs."""
    scores = [score for folder in sweeps.reported(top) for score in results.read(folder.results)]
    results.write(top.results, scores)
    page.update(top)


def score_each(top: RunFolder, score: Callable[[Path], list[Score]]) -> list[Score]:
    """Score the study's finished runs in turn. What is done joins its report, come what may."""
    runs = sweeps.reported(top)
    finished = [run for run in runs if run.model.exists()]
    if not finished:
        raise UserError(f"No run in {top.path} has a model yet. Run its study command again.")
    if len(finished) < len(runs):
        note(
            f"{len(runs) - len(finished)} of {len(runs)} runs have no model yet, and are left out."
        )
    with top.locked():
        try:
            return [found for run in finished for found in score(run.path)]
        finally:
            collect(top)


def _checked(recipes: list[Recipe], top: RunFolder) -> dict[RunFolder, Recipe]:
    """Each run by its folder. Whatever is refused is refused here, before any file is written.

    A run must also be like the other seeds of its arm that the study already holds.
    """
    members: dict[RunFolder, Recipe] = {}
    sources: dict[tuple[str, str | None], Source] = {}
    held = top.members()
    for recipe in {recipe.label: recipe for recipe in recipes}.values():
        if recipe.data.reads_text and not (recipe.study.cluster or recipe.model.init_from):
            check_memory(recipe)  # before the hours that tokenising can take
    for recipe in recipes:
        own = top.member(recipe.folder_name, recipe.seed)
        siblings = [folder for folder in held if folder.path.parent == own.path.parent]
        for folder in siblings:
            recipe = identity.check_recipe(folder, recipe, any_seed=True)
        if any(own.path == other.path for other in members):
            raise UserError(f"study.sweep has the point {recipe.folder_name} twice.")
        members[own] = recipe = identity.check_recipe(own, recipe)
        start = recipe.model.init_from and locate(recipe.model.init_from)
        if (key := (recipe.data.model_dump_json(), start)) not in sources:
            sources[key] = recipe.data.prepare(start)
        origin = identity.origin(recipe, sources[key])
        for folder in siblings:
            identity.check_origin(folder, origin)
    for summary in dict.fromkeys(
        "\n".join(source.summary) for source in sources.values() if source.summary
    ):
        note(summary)
    return members


def run_all(recipes: dict[RunFolder, Recipe], executor: Executor) -> dict[RunFolder, str]:
    """Train each folder's run, the longest first. Returns why each run that failed did.

    Any executor will do whose processes see these folders.
    """
    steps = {folder: recipe.train.last_step for folder, recipe in recipes.items()}
    done = {folder: metrics.last_step(folder.metrics) for folder in steps}
    futures = {
        folder: executor.submit(
            member.train, folder.path.resolve(), member.handover(recipes[folder])
        )
        for folder in sorted(steps, key=steps.__getitem__, reverse=True)
    }
    failures = {}
    with track("Study", sum(steps.values()), sum(done.values())) as advance:
        while futures:
            wait(futures.values(), SECONDS_BETWEEN_POLLS)
            running = [folder for folder, future in futures.items() if future.running()]
            ended = [folder for folder, future in futures.items() if future.done()]
            for folder in ended:
                if cause := _failure(futures.pop(folder)):
                    failures[folder] = cause
                    note(f"{_name(folder)} failed: {cause}")
                elif shortfall := folder.read_info().get("shortfall"):
                    note(f"{_name(folder)} is done, but has not learnt its task: {shortfall}.")
                else:
                    note(f"{_name(folder)} is done.")
            for folder in [*running, *ended]:
                step = steps[folder] if folder in ended else metrics.last_step(folder.metrics)
                advance(step - done[folder], ", ".join(map(_name, running)))
                done[folder] = step
    return failures


def _failure(future: Future[str | None]) -> str | None:
    if (error := future.exception()) is None:
        return future.result()
    return f"Its process was stopped: {first_line(error)}"


def _name(folder: RunFolder) -> str:
    return f"{folder.path.parent.name}/{folder.path.name}"


def _done(folder: RunFolder, recipe: Recipe) -> bool:
    finished = folder.read_info().get("finished")
    return bool(finished) and load_stored(folder).resolved() == recipe.resolved()


def _claim(folder: RunFolder, recipe: Recipe) -> bool:
    """Write a run's recipe to its folder. Returns whether there is work to do."""
    with folder.locked():
        if not (done := _done(folder, recipe)):
            write_text(folder.recipe, recipe.to_yaml())
            folder.update_info(arm=recipe.label, seed=recipe.seed, finished=False, error=None)
        folder.update_info(baseline=recipe.study.baseline, swept=recipe.swept)
    return not done
