"""``lengthwise study`` and ``lengthwise demo``."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from lengthwise import hardware
from lengthwise.data import TextData
from lengthwise.errors import StudyError, UserError
from lengthwise.files import PathLike, write_text
from lengthwise.jobs.reporting import report
from lengthwise.jobs.training import check_folder
from lengthwise.jobs.workers import run_all
from lengthwise.progress import note
from lengthwise.recipe import loading
from lengthwise.recipe.loading import Overrides
from lengthwise.recipe.schema import Recipe
from lengthwise.runs import results
from lengthwise.runs.folder import RunFolder
from lengthwise.train import ranks


def study(
    recipe: PathLike,
    *,
    arms: str | Iterable[str] = (),
    data: PathLike | Iterable[PathLike] | None = None,
    out: PathLike | None = None,
    steps: int | None = None,
    seed: int | None = None,
    changes: Mapping[str, Any] | None = None,
    workers: int | None = None,
) -> Path:
    """Train and score each arm of a recipe on each seed, then write one report over them all.

    Calling it again resumes. The arguments that `train` also takes apply to every arm.

    Args:
        arms: Only these, by name or by a pattern such as ``"gla-*"``. Others that are already in
            the folder stay in the report.
        data: The text of those arms that train on text.
        seed: Only this one.
        workers: Runs at a time. Defaults to one for each core, or to one on an accelerator.

    Returns:
        The study's folder.
    """
    if ranks.count() > 1:
        raise UserError("A study starts its own processes. Under torchrun, use: train RECIPE:ARM")
    if workers is not None and workers < 1:
        raise UserError(f"--workers must be at least 1, got {workers}.")
    overrides = Overrides(data, steps, seed, changes or {})
    recipes = loading.members(recipe, [arms] if isinstance(arms, str) else list(arms), overrides)
    _check_text(recipes)
    top = RunFolder(Path("runs", recipes[0].name) if out is None else out)
    with top.locked():
        if top.info.exists() or top.recipe.exists() or (top.results.exists() and not top.members()):
            raise UserError(f"{top.path} holds a single run or its scores. Choose another --out.")
        members = {top.member(member.label, member.seed): member for member in recipes}
        for folder, member in members.items():
            check_folder(folder, member)
        pending = {folder: m.train.steps for folder, m in members.items() if _claim(folder, m)}

        on_cpu = hardware.pick_device(recipes[0].train.device).type == "cpu"
        cores = torch.get_num_threads()
        workers = max(1, min(workers or (cores if on_cpu else 1), len(pending)))
        note(f"{len(pending)} of {len(members)} runs to go, {workers} at a time, in {top.path}.")
        failures = run_all(pending, workers, max(1, cores // workers))
        for folder, cause in failures.items():
            folder.update_info(error=cause)
        scores = [score for folder in top.members() for score in results.read(folder.results)]
        results.write(top.results, scores)
        report(top.path)
    if failures:
        raise StudyError(
            f"{len(failures)} of {len(members)} runs failed; see {next(iter(failures)).log}. "
            f"The rest are in {top.report}."
        )
    return top.path


def demo(*, out: PathLike | None = None, steps: int | None = None) -> Path:
    """Run the study of the preset `demo`, which needs no data and no download."""
    return study("demo", out=out, steps=steps)


def _check_text(recipes: list[Recipe]) -> None:
    """Missing text would fail in every run, and only after each had claimed its folder."""
    for text in {r.data.model_dump_json(): r.data for r in recipes}.values():
        if isinstance(text, TextData):
            text.open()


def _claim(folder: RunFolder, recipe: Recipe) -> bool:
    """Write a run's recipe to its folder. Returns whether there is work to do."""
    with folder.locked():
        text = recipe.to_yaml()
        if folder.read_info().get("finished") and folder.recipe.read_text("utf-8") == text:
            return False
        write_text(folder.recipe, text)
        folder.update_info(arm=recipe.label, seed=recipe.seed, finished=False, error=None)
    return True
