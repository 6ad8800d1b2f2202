"""From a preset's name or a file to a checked recipe.

Later wins: what the file extends, the file, the arm, and then the caller's changes.
"""

import fnmatch
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from lengthwise.config.overrides import apply_changes
from lengthwise.config.settings import validate
from lengthwise.errors import UserError, suggest
from lengthwise.extensions import UnknownNameError, import_files
from lengthwise.files import PathLike, absolute, local_or_named, path_list
from lengthwise.recipe.lookup import locate, own_imports, read
from lengthwise.recipe.schema import Recipe, Study
from lengthwise.runs.folder import RunFolder

MOST_RUNS = 1000


@dataclass(frozen=True)
class Overrides:
    """What a command line says over a recipe."""

    data: PathLike | Iterable[PathLike] | None = None
    steps: int | None = None
    seed: int | None = None
    changes: Mapping[str, Any] = field(default_factory=dict)
    imports: PathLike | Iterable[PathLike] = ()


def load(source: PathLike, overrides: Overrides | None = None, arm: str | None = None) -> Recipe:
    """`source` is a preset or a file, and may end in ``:ARM``."""
    overrides = overrides or Overrides()
    location = locate(source)
    path, named_arm = location.path, location.arm
    values = {"name": path.stem, **read(path)}
    if arm := arm or named_arm:
        arms = study(source, overrides).arms
        if arm not in arms:
            hint = suggest(arm, arms) if arms else "It has no arms."
            raise UserError(f"{path.stem} has no arm {arm!r}. {hint}")
        if any(key.partition(".")[0] == "imports" for key in arms[arm]):
            raise UserError(f"The arm {arm} sets imports. Put them at the top of the recipe.")
        values = apply_changes(values, {**arms[arm], "arm": arm})
    if any(key.partition(".")[0] == "imports" for key in overrides.changes):
        raise UserError("The setting imports cannot be changed. To add a file, pass `imports`.")
    values = apply_changes(values, overrides.changes)
    if overrides.seed is not None:
        values["seed"] = overrides.seed
    files = [*own_imports(location), *map(absolute, path_list(overrides.imports))]
    recipe = _with_paths(_validated(values, files), overrides.data)
    if overrides.steps is None:
        return recipe
    return recipe.model_copy(update={"train": recipe.train.scaled(overrides.steps)})


def load_stored(folder: RunFolder) -> Recipe:
    """A run's own recipe. It runs none of the files that it names."""
    return load(folder.path.resolve())


def members(source: PathLike, patterns: list[str], overrides: Overrides) -> list[Recipe]:
    """A study's runs: the arms that fit a pattern, or else all, each on each of its seeds."""
    found, named_arm = study(source, overrides), locate(source).arm
    arms = found.arms
    patterns = patterns or ([named_arm] if named_arm else list(arms))
    # A pattern that fits nothing is kept, for `load` to refuse by name.
    fitting = [arm for pattern in patterns for arm in _fitting(found, pattern) or [pattern]]
    chosen: list[str | None] = [*dict.fromkeys(fitting)] or [None]
    _check_size(len(chosen) * len(found.seeds or [None]))
    bare = {arm: load(source, replace(overrides, data=None), arm) for arm in chosen}
    _check_size(sum(recipe.study.runs for recipe in bare.values()))
    on_text = [arm for arm, recipe in bare.items() if recipe.data.reads_text]
    recipes = []
    for arm, recipe in bare.items():
        if (baseline := recipe.study.baseline) and baseline not in arms:
            raise UserError(
                f"study.baseline: there is no arm {baseline!r}. {suggest(baseline, arms)}"
            )
        data = overrides.data if arm in on_text or not on_text else None
        seeds = recipe.study.seeds if overrides.seed is None else None
        for point in _points(recipe.study.sweep, overrides.changes):
            changes = {**overrides.changes, **point, "swept": point}
            for seed in dict.fromkeys(seeds or [recipe.seed]):
                own = replace(overrides, seed=seed, data=data, changes=changes)
                recipes.append(load(source, own, arm))
    return recipes


def _check_size(runs: int) -> None:
    if runs > MOST_RUNS:
        raise UserError(f"This study has {runs:,} runs, and the limit is {MOST_RUNS:,}.")


def _points(sweep: dict[str, list[Any]], changes: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Each combination of the swept values. A key that the caller has set keeps that one value."""
    for key in sweep:
        if key.partition(".")[0] not in ("model", "data", "train"):
            raise UserError(f"study.sweep takes settings of model, data and train, not {key}.")
    grid = {key: [changes[key]] if key in changes else values for key, values in sweep.items()}
    return [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]


def study(source: PathLike, overrides: Overrides) -> Study:
    changes = {key: v for key, v in overrides.changes.items() if key.partition(".")[0] == "study"}
    values = apply_changes(read(locate(source).path), changes)
    found = validate(Study, values.get("study", {}), "study")
    for name in found.only or []:
        if name not in found.arms:
            raise UserError(f"study.only: there is no arm {name!r}. {suggest(name, found.arms)}")
    arms = {name: found.arms[name] for name in found.only or found.arms}
    return found.model_copy(update={"arms": _crossed(found, arms) if found.tasks else arms})


def _crossed(study: Study, arms: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Each arm on each task, where it is compared with its baseline on the same task."""
    if not arms:
        raise UserError("study.tasks needs study.arms, to run on them.")
    crossed = {}
    for (task, shared), (arm, own) in product(study.tasks.items(), arms.items()):
        for key in shared.keys() & own.keys():
            raise UserError(f"The task {task} and the arm {arm} both set {key}. Set it in one.")
        changes = {**shared, **own}
        if baseline := changes.get("study.baseline", study.baseline):
            changes["study.baseline"] = f"{task}.{baseline}"
        crossed[f"{task}.{arm}"] = changes
    return crossed


def _fitting(found: Study, pattern: str) -> list[str]:
    """Among crossed arms, an arm's own name stands for it on every task."""
    on_tasks = [f"{task}.{pattern}" for task in found.tasks]
    return [arm for own in (pattern, *on_tasks) for arm in fnmatch.filter(found.arms, own)]


def _validated(values: dict[str, Any], files: list[str]) -> Recipe:
    """Run `files` first. The recipe may name others, if it is a stored one."""
    import_files(files)
    withheld = [file for file in values["imports"] if file not in files]
    try:
        return validate(Recipe, {**values, "imports": list(dict.fromkeys(files or withheld))})
    except UnknownNameError as error:
        if not withheld:
            raise
        raise UserError(
            f"{error} This run was made with {', '.join(withheld)}, but a stored folder never "
            "runs code by itself."
        ) from None


def _with_paths(recipe: Recipe, given: PathLike | Iterable[PathLike] | None) -> Recipe:
    """Put in the caller's text, and make local paths absolute, so that it works from anywhere."""
    model = recipe.model.model_copy(update={"init_from": local_or_named(recipe.model.init_from)})
    return recipe.model_copy(
        update={"data": recipe.data.with_paths(path_list(given)), "model": model}
    )
