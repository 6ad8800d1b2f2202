"""Which files a path, a folder or a glob stands for."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from lengthwise.errors import UserError

# Hidden by their systems, though their names do not begin with a dot.
_HIDDEN = {"__macosx", "desktop.ini", "thumbs.db"}


def find_files(paths: Iterable[str | Path], skipped: list[Path]) -> list[Path]:
    """Each file once, in the order given, and by name within a folder or a glob.

    `skipped` gains what lay in a folder and was left out.
    """
    found: dict[str, Path] = {}
    for given in paths:
        if not (matches := expand(Path(given).expanduser())):
            raise UserError(f"No file matches {given}.")
        for match in matches:
            found |= {os.path.realpath(file): file for file in _walk(match, (), skipped)}
    return list(found.values())


def expand(path: Path) -> list[Path]:
    """What a pattern matches. A path that exists, or is no pattern, stands for itself."""
    if path.exists() or not glob.has_magic(str(path)):
        return [path]
    # The part that exists is no pattern, whatever brackets its name contains.
    root = next(parent for parent in path.parents if parent.exists())
    # Within a name, ** means *.
    parts = [p if p == "**" else re.sub(r"\*+", "*", p) for p in path.relative_to(root).parts]
    matches = set(_glob(root, parts, ()))
    return _by_name(m for m in matches if all(map(_is_visible, m.relative_to(root).parts)))


def _glob(folder: Path, parts: list[str], above: tuple[Path, ...]) -> Iterator[Path]:
    """pathlib's ** enters no link. Here it enters those that `_walk` does."""
    yield from folder.glob("/".join(parts))
    for n in [n for n, part in enumerate(parts) if part == "**"]:
        for link in filter(Path.is_symlink, folder.glob("/".join([*parts[: n + 1], "*"]))):
            route = (*above, link.parent.resolve())
            if link.is_dir() and not _leads_up(link, route):
                yield from _glob(link, parts[n:], route)


def _walk(path: Path, above: tuple[Path, ...], skipped: list[Path]) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif not path.exists() and not path.is_symlink():
        raise UserError(f"There is no file or folder {path}.")
    elif not path.is_dir():
        raise UserError(f"{path} is {'not a regular file' if path.exists() else 'a broken link'}.")
    elif not _leads_up(path, above):
        children = _by_name(path.iterdir())
        wanted = _of_a_saved_data_set(path) or [c for c in children if _is_visible(c.name)]
        skipped += _by_name(set(children) - set(wanted))
        for child in wanted:
            yield from _walk(child, (*above, path.resolve()), skipped)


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


def _is_visible(name: str) -> bool:
    return name == ".." or not (name.startswith(".") or name.lower() in _HIDDEN)


def _by_name(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: ([part.lower() for part in path.parts], path))
