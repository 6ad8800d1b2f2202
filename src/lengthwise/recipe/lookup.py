"""Finds a recipe's file, and merges it over what it extends."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from lengthwise import presets
from lengthwise.config.overrides import merge, unmarked
from lengthwise.config.yaml_text import LARGEST_TEXT, parse_yaml
from lengthwise.errors import UserError, check_version
from lengthwise.files import PathLike, absolute
from lengthwise.recipe import migrations
from lengthwise.recipe.layers import FORMAT_VERSION, Layer
from lengthwise.runs.folder import RunFolder

LONGEST_CHAIN = 16  # of recipes that extend one another


class Location(NamedTuple):
    path: Path
    arm: str | None = None  # the name after a colon
    stored: bool = False  # whether it was named by its folder


class Written(NamedTuple):
    """A recipe as its files give it, before any arm or change."""

    values: dict[str, Any]
    files: list[Layer]  # each after the one that it extends
    imports: list[str]  # the Python files that it may run

    @property
    def without_arms(self) -> dict[str, Any]:
        """What one run is made from. A large study's arms would be copied for each of its runs."""
        study = self.values.get("study", {})
        return {**self.values, "study": {**study, "arms": {}, "tasks": {}, "only": None}}


def locate(source: PathLike) -> Location:
    """The file that a preset, a path or a run folder stands for."""
    name = os.fspath(source)
    path = Path(name).expanduser()
    if path.is_file():
        return Location(path)
    if name not in presets.names() and (path / "recipe.yaml").is_file():
        return Location(path / "recipe.yaml", stored=True)
    base, colon, arm = name.rpartition(":")
    if colon and base:
        return locate(base)._replace(arm=arm)
    return Location(presets.path(name))


def read(location: Location) -> Written:
    """Every file of the chain adds its imports. For all else, the later file wins."""
    merged: dict[str, Any] = {}
    chain = list(_chain(location.path))
    for _, file in reversed(chain):
        merged.pop("name", None)
        imports = [*merged.get("imports", []), *file.values.get("imports", [])]
        merged = {**merge(merged, file.values), "imports": imports}
    files = [file for _, file in reversed(chain)]
    merged = migrations.keep_replacing({"name": location.path.stem, **merged}, files)
    return Written(merged, files, _own_imports(chain, location.stored))


def _own_imports(chain: list[tuple[Path, Layer]], stored: bool) -> list[str]:
    """The files that a recipe may run: none that a stored folder names, or what it extends."""
    files: list[str] = []
    for path, file in chain:
        if stored or RunFolder(path.parent).stores(path):
            break
        files = [*file.values.get("imports", []), *files]
    return files


def _chain(path: Path, children: tuple[Path, ...] = ()) -> Iterator[tuple[Path, Layer]]:
    """A file, and then each that it extends."""
    if path.resolve() in children:
        raise UserError(f"The recipe {path} extends itself.")
    if len(children) > LONGEST_CHAIN:
        raise UserError(f"{children[0]} extends a chain of over {LONGEST_CHAIN} recipes.")
    with path.open("rb") as file:
        values = parse_yaml(file.read(LARGEST_TEXT + 1), path)
    if not isinstance(values, dict):
        raise UserError(
            f"{path} must contain a recipe's sections, as in `lengthwise presets lm-tiny`."
        )
    check_version(values.get("version", FORMAT_VERSION), FORMAT_VERSION, path)
    if "imports" in values:
        values["imports"] = _beside(path, values["imports"])
    parent = values.pop("extends", None)
    version = values.pop("version", None)
    # A run writes its `arm`, even where that is null.
    layer = Layer(values, path.name, version, of_a_run="arm" in values)
    migrations.keep_first_sampling(layer)
    yield path, layer
    if parent is None:
        return
    if not isinstance(parent, str):
        raise UserError(f"{path}: extends takes a preset's name or a file, got {parent!r}.")
    beside = path.parent / parent
    extended = beside if beside.is_file() else presets.path(parent)
    yield from _chain(extended, (*children, path.resolve()))


def _beside(recipe: Path, files: object) -> list[str]:
    files = [files] if isinstance(files, str) else files
    if not isinstance(files, list) or not all(isinstance(file, str) for file in files):
        raise UserError(f"{recipe}: imports takes a list of Python files, got {files!r:.80}.")
    return [absolute(recipe.parent / Path(file).expanduser()) for file in files]


def arms(preset: str) -> list[str]:
    found = unmarked(read(Location(presets.path(preset))).values.get("study", {}))
    names = list(found.get("only") or found.get("arms", {}))
    return [f"{task}.{name}" for task in found.get("tasks", {}) for name in names] or names
