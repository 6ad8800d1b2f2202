"""Finds a recipe's file, and merges it over what it extends."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from lengthwise import presets
from lengthwise.config.overrides import merge
from lengthwise.config.yaml_text import LARGEST_TEXT, parse_yaml
from lengthwise.errors import UserError, check_version
from lengthwise.files import PathLike, absolute
from lengthwise.runs.folder import RunFolder

FORMAT_VERSION = 2
LONGEST_CHAIN = 16  # of recipes that extend one another


class Location(NamedTuple):
    path: Path
    arm: str | None = None  # the name after a colon
    stored: bool = False  # whether it was named by its folder


def locate(source: PathLike) -> Location:
    """The file that a preset, a path or a run folder stands for."""
    name = os.fspath(source)
    path = Path(name).expanduser()
    if path.is_file():
        return Location(path)
    if name not in presets.names() and (path / "recipe.yaml").is_file():
        return Location(path / "recipe.yaml", stored=True)
    base, colon, arm = name.rpartition(":")
    return locate(base)._replace(arm=arm) if colon and base else Location(presets.path(name))


def own_imports(location: Location) -> list[str]:
    """The files that a recipe may have run: none that a stored folder names, or what it extends."""
    files: list[str] = []
    for path, values in _chain(location.path):
        if location.stored or RunFolder(path.parent).stores(path):
            break
        files = [*values.get("imports", []), *files]
    return files


def read(path: Path) -> dict[str, Any]:
    """Every file of the chain adds its imports. For all else, the later file wins."""
    merged: dict[str, Any] = {}
    for _, values in reversed(list(_chain(path))):
        merged.pop("name", None)
        imports = [*merged.get("imports", []), *values.get("imports", [])]
        merged = {**merge(merged, values), "imports": imports}
    return merged


def _chain(path: Path, children: tuple[Path, ...] = ()) -> Iterator[tuple[Path, dict[str, Any]]]:
    """A file with its values, and then each that it extends."""
    if path.resolve() in children:
        raise UserError(f"The recipe {path} extends itself.")
    if len(children) > LONGEST_CHAIN:
        raise UserError(f"{children[0]} extends a chain of over {LONGEST_CHAIN} recipes.")
    with path.open("rb") as file:
        values = parse_yaml(file.read(LARGEST_TEXT + 1), path)
    if not isinstance(values, dict):
        raise UserError(
            f"{path} must hold a recipe's sections, as in `lengthwise presets lm-tiny`."
        )
    check_version(values.get("version", FORMAT_VERSION), FORMAT_VERSION, path)
    if "imports" in values:
        values["imports"] = _beside(path, values["imports"])
    _migrate(values)
    parent = values.pop("extends", None)
    yield path, values
    if parent is None:
        return
    if not isinstance(parent, str):
        raise UserError(f"{path}: extends takes a preset's name or a file, got {parent!r}.")
    beside = path.parent / parent
    yield from _chain(
        beside if beside.is_file() else presets.path(parent), (*children, path.resolve())
    )


def _migrate(values: dict[str, Any]) -> None:
    """A run of version 1 held its text out, and cut it into rows, by the first method.

    A recipe that a run wrote is known by its `arm`, which it has even where that is null.
    """
    data, of_a_run = values.get("data"), "arm" in values
    if (
        values.pop("version", FORMAT_VERSION) == 1
        and of_a_run
        and isinstance(data, dict)
        and "holdout" in data
    ):
        data.setdefault("sampling", 1)


def _beside(recipe: Path, files: object) -> list[str]:
    files = [files] if isinstance(files, str) else files
    if not isinstance(files, list) or not all(isinstance(file, str) for file in files):
        raise UserError(f"{recipe}: imports takes a list of Python files, got {files!r:.80}.")
    return [absolute(recipe.parent / Path(file).expanduser()) for file in files]


def arms(preset: str) -> list[str]:
    found = read(presets.path(preset)).get("study", {})
    names = list(found.get("only") or found.get("arms", {}))
    return [f"{task}.{name}" for task in found.get("tasks", {}) for name in names] or names
