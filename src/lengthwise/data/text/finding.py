"""Which files a path, a folder or a glob stands for."""

import glob
import os
from collections.abc import Iterable, Iterator
from fnmatch import fnmatch
from pathlib import Path

from lengthwise.errors import UserError

# Hidden by their systems, though their names do not begin with a dot.
_HIDDEN = {"__macosx", "desktop.ini", "thumbs.db"}


def find_files(paths: Iterable[str | Path], passed_over: list[Path] | None = None) -> list[Path]:
    """Each file once, in the order given, and by name within a folder or a glob.

    `passed_over` gains what lay in a folder and was left out.
    """
    passed_over = [] if passed_over is None else passed_over
    found: dict[str, Path] = {}
    for given in paths:
        if not (matches := expand(Path(given).expanduser())):
            raise UserError(f"No file matches {given}.")
        for match in matches:
            found |= {os.path.realpath(file): file for file in _walk(match, (), passed_over)}
    return list(found.values())


def expand(path: Path) -> list[Path]:
    """What a pattern matches. A path that exists, or is no pattern, stands for itself."""
    if path.exists() or not glob.has_magic(str(path)):
        return [path]
    # The part that exists is no pattern, whatever brackets its name holds.
    root = next(parent for parent in path.parents if parent.exists())
    return _by_name(set(_matches(root, path.relative_to(root).parts, ())))


def _matches(path: Path, parts: tuple[str, ...], above: tuple[Path, ...]) -> Iterator[Path]:
    """The library's glob follows links that lead up, and two of them never let it finish."""
    if not parts:
        yield path
    elif parts[0] == "..":
        yield from _matches(path / "..", parts[1:], ())
    elif path.is_dir() and not _leads_up(path, above):
        if parts[0] == "**":
            yield from _matches(path, parts[1:], above)
        for child in filter(_is_visible, path.iterdir()):
            if parts[0] == "**" or fnmatch(child.name, parts[0]):
                rest = parts if parts[0] == "**" else parts[1:]
                yield from _matches(child, rest, (*above, path.resolve()))


def _walk(path: Path, above: tuple[Path, ...], passed_over: list[Path]) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif not path.is_dir():
        kind = "is not a regular file" if path.exists() else "is a broken link"
        missing = not path.exists() and not path.is_symlink()
        raise UserError(f"There is no file or folder {path}." if missing else f"{path} {kind}.")
    elif not _leads_up(path, above):
        children = _by_name(path.iterdir())
        wanted = _of_a_saved_data_set(path) or list(filter(_is_visible, children))
        passed_over += _by_name(set(children) - set(wanted))
        for child in wanted:
            yield from _walk(child, (*above, path.resolve()), passed_over)


def _of_a_saved_data_set(folder: Path) -> list[Path]:
    """The rows in a folder that `datasets` made with `save_to_disk`, or its training split."""
    if (folder / "dataset_dict.json").is_file():
        splits = [child for child in _by_name(folder.iterdir()) if child.is_dir()]
        if len(splits) > 1 and folder / "train" not in splits:
            raise UserError(
                f"{folder} has several splits, and none is train. Name one, such as {splits[0]}."
            )
        return splits if len(splits) == 1 else [folder / "train"]
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        return _by_name(folder.glob("data-*.arrow"))
    return []


def _leads_up(folder: Path, above: tuple[Path, ...]) -> bool:
    return any(ancestor.is_relative_to(folder.resolve()) for ancestor in above)


def _is_visible(path: Path) -> bool:
    return not path.name.startswith(".") and path.name.lower() not in _HIDDEN


def _by_name(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: ([part.lower() for part in path.parts], path))
