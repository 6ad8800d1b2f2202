"""From a preset's name or a file to a checked recipe.

Later wins: what the file extends, the file, the arm, and then the caller's changes.
"""

import fnmatch
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lengthwise.data import TextData
from lengthwise.errors import UserError, suggest
from lengthwise.files import PathLike, path_list
from lengthwise.recipe.files import locate, read
from lengthwise.recipe.schema import Recipe, Study
from lengthwise.settings import apply_changes, validate

MOST_RUNS = 1000


@dataclass(frozen=True)
class Overrides:
    """What a command line says over a recipe."""

    data: PathLike | Iterable[PathLike] | None = None
    steps: int | None = None
    seed: int | None = None
    changes: Mapping[str, Any] = field(default_factory=dict)


def load(source: PathLike, overrides: Overrides | None = None, arm: str | None = None) -> Recipe:
    """`source` is a preset or a file, and may end in ``:ARM``."""
    overrides = overrides or Overrides()
    path, named_arm = locate(source)
    values = {"name": path.stem, **read(path)}
    if arm := arm or named_arm:
        arms = study(source, overrides).arms
        if arm not in arms:
            hint = suggest(arm, arms) if arms else "It has no arms."
            raise UserError(f"{path.stem} has no arm {arm!r}. {hint}")
        values = apply_changes(values, {**arms[arm], "arm": arm})
    values = apply_changes(values, overrides.changes)
    if overrides.seed is not None:
        values["seed"] = overrides.seed
    recipe = _with_data(validate(Recipe, values), overrides.data)
    if overrides.steps is None:
        return recipe
    return recipe.model_copy(update={"train": recipe.train.scaled(overrides.steps)})


def members(source: PathLike, patterns: list[str], overrides: Overrides) -> list[Recipe]:
    """A study's runs: the arms that fit a pattern, or else all, each on each of its seeds."""
    arms, named_arm = study(source, overrides).arms, locate(source)[1]
    patterns = patterns or ([named_arm] if named_arm else list(arms))
    # A pattern that fits nothing is kept, for `load` to refuse by name.
    fitting = [arm for pattern in patterns for arm in fnmatch.filter(arms, pattern) or [pattern]]
    chosen: list[str | None] = [*dict.fromkeys(fitting)] or [None]
    count = len(chosen) * len(study(source, overrides).seeds or [None])
    if count > MOST_RUNS:
        raise UserError(f"This study has {count:,} runs, and the limit is {MOST_RUNS:,}.")
    bare = {arm: load(source, replace(overrides, data=None), arm) for arm in chosen}
    on_text = [arm for arm, recipe in bare.items() if isinstance(recipe.data, TextData)]
    recipes = []
    for arm, recipe in bare.items():
        data = overrides.data if arm in on_text or not on_text else None
        seeds = recipe.study.seeds if overrides.seed is None else None
        for seed in dict.fromkeys(seeds or [recipe.seed]):
            recipes.append(load(source, replace(overrides, seed=seed, data=data), arm))
    return recipes


def study(source: PathLike, overrides: Overrides) -> Study:
    changes = {key: v for key, v in overrides.changes.items() if key.partition(".")[0] == "study"}
    values = apply_changes(read(locate(source)[0]), changes)
    found = validate(Study, values.get("study", {}), "study")
    for name in found.only or []:
        if name not in found.arms:
            raise UserError(f"study.only: there is no arm {name!r}. {suggest(name, found.arms)}")
    arms = {name: found.arms[name] for name in found.only or found.arms}
    return found.model_copy(update={"arms": arms})


def _with_data(recipe: Recipe, given: PathLike | Iterable[PathLike] | None) -> Recipe:
    """Put in --data, and make local paths absolute, so that the recipe works from anywhere."""
    data, model = recipe.data, recipe.model
    paths = path_list(given)
    if isinstance(data, TextData):
        update: dict[str, Any] = {
            "paths": [_absolute(path) for path in paths or data.paths],
            "validation": [_absolute(path) for path in data.validation],
            "tokenizer": _local_or_named(data.tokenizer),
        }
        if update["paths"]:
            update["dataset"] = None
        data = data.model_copy(update=update)
    elif paths:
        raise UserError(f"{recipe.label} trains on the generated task {data.task}: drop --data.")
    model = model.model_copy(update={"init_from": _local_or_named(model.init_from)})
    return recipe.model_copy(update={"data": data, "model": model})


def _absolute(path: PathLike) -> str:
    return str(Path(path).expanduser().resolve())


def _local_or_named(name: str | None) -> str | None:
    return _absolute(name) if name and Path(name).expanduser().exists() else name
