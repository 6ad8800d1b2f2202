"""Finds a recipe's file, and merges it over what it extends."""

import os
from pathlib import Path
from typing import Any

from lengthwise import presets
from lengthwise.errors import UserError, check_version
from lengthwise.files import PathLike
from lengthwise.settings import merge
from lengthwise.yaml_text import LARGEST_TEXT, parse_yaml

FORMAT_VERSION = 1
LONGEST_CHAIN = 16  # of recipes that extend one another


def locate(source: PathLike) -> tuple[Path, str | None]:
    """The file that a preset, a path or a run folder stands for, and the arm after a colon."""
    name = os.fspath(source)
    path = Path(name).expanduser()
    if path.is_file():
        return path, None
    if name not in presets.names() and (path / "recipe.yaml").is_file():
        return path / "recipe.yaml", None
    base, colon, arm = name.rpartition(":")
    return (locate(base)[0], arm) if colon and base else (presets.path(name), None)


def read(path: Path, children: tuple[Path, ...] = ()) -> dict[str, Any]:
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
    if (parent := values.pop("extends", None)) is None:
        return values
    if not isinstance(parent, str):
        raise UserError(f"{path}: extends takes a preset's name or a file, got {parent!r}.")
    beside = path.parent / parent
    base = read(beside if beside.is_file() else presets.path(parent), (*children, path.resolve()))
    base.pop("name", None)
    return merge(base, values)


def arms(preset: str) -> list[str]:
    found = read(presets.path(preset)).get("study", {})
    return list(found.get("only") or found.get("arms", {}))
