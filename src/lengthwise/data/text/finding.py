"""Which files a path, a folder or a glob stands for."""

import glob
from collections.abc import Iterable, Iterator
from pathlib import Path

from lengthwise.errors import UserError

# Hidden by their systems, though their names do not begin with a dot.
_HIDDEN = {"__macosx", "desktop.ini", "thumbs.db"}


def find_files(paths: Iterable[str | Path]) -> list[Path]:
    """Each file once, in the order given, and by name within a folder or a glob."""
    found = (file for path in paths for file in _expand(Path(path).expanduser()))
    return list({file.resolve(): file for file in found}.values())


def _expand(path: Path) -> Iterator[Path]:
    if path.exists() or not glob.has_magic(str(path)):
        return _walk(path, ())
    # The part that exists is no pattern, whatever brackets its name holds.
    root = next(parent for parent in path.parents if parent.exists())
    pattern = str(path.relative_to(root))
    matches = [root / name for name in glob.glob(pattern, root_dir=root, recursive=True)]  # noqa: PTH207
    if not (matches := _visible(matches, root)):
        raise UserError(f"No file matches {path}.")
    return (file for match in matches for file in _walk(match, ()))


def _walk(path: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif not path.is_dir():
        kind = "is not a regular file" if path.exists() else "is a broken link"
        missing = not path.exists() and not path.is_symlink()
        raise UserError(f"There is no file or folder {path}." if missing else f"{path} {kind}.")
    elif not any(folder.is_relative_to(path.resolve()) for folder in above):  # A link may lead up.
        for child in _visible(path.iterdir(), path):
            yield from _walk(child, (*above, path.resolve()))


def _visible(paths: Iterable[Path], root: Path) -> list[Path]:
    parts = {path: [name.lower() for name in path.relative_to(root).parts] for path in paths}
    return sorted(
        (
            path
            for path, names in parts.items()
            if not any(name.startswith(".") or name in _HIDDEN for name in names)
        ),
        key=lambda path: (parts[path], path),
    )
