"""Writes that either finish or leave the old content, and reads that name what is damaged."""

import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lengthwise.errors import UserError

PARTIAL = ".partial"

PathLike = str | os.PathLike[str]


def path_list(given: PathLike | Iterable[PathLike] | None) -> list[str]:
    """One path may stand for a list of one."""
    if isinstance(given, str | os.PathLike):
        return [os.fspath(given)]
    return [os.fspath(path) for path in given or []]


def absolute(path: PathLike) -> str:
    """Also of a link that leads to itself, which whoever opens it can then refuse."""
    return require_unicode(os.path.realpath(Path(path).expanduser()))


def require_unicode(text: str) -> str:
    """Recipes, results and pages are UTF-8, so they cannot hold other bytes."""
    if re.search("[\ud800-\udfff]", text):
        raise UserError(f"{text!a:.200} is not valid UTF-8. Rename or retype it.")
    return text


def safe_name(name: str) -> str:
    """One folder's or file's name for a user's name. Different names stay different."""
    is_plain = re.fullmatch(r'[^\x00-\x20./\\:*?"<>|][^\x00-\x1f/\\:*?"<>|]*', name)
    if is_plain and len(name.encode()) <= 200:
        return name
    return "-".join([*re.findall(r"\w+", name[:40]), short_digest(name)])


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def short_digest(value: object) -> str:
    """Of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]


def local_or_named(name: str | None) -> str | None:
    """A folder's absolute path, or else the name as it is, which may be one on the Hub."""
    return absolute(name) if name and Path(name).expanduser().exists() else name


def _beside(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")


def _sync(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _sync_names(folder: Path) -> None:
    """Make a rename outlast a power cut, on the systems that can."""
    with suppress(OSError):
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """A draft to write, which takes the place of `path` only once the block has finished."""
    draft = _beside(path)
    try:
        yield draft
        _sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with new_file(path) as draft:
        draft.write_text(text, encoding="utf-8")


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A draft folder that takes the place of `path` only once the block has finished."""
    draft, old = _beside(path), _beside(path)
    draft.mkdir()
    try:
        yield draft
        for file in filter(Path.is_file, draft.rglob("*")):
            _sync(file)
        _sync_names(draft)
        if path.exists():
            path.rename(old)
        draft.rename(path)
        _sync_names(path.parent)
    finally:
        if old.exists() and not path.exists():
            old.rename(path)
        for leftover in (draft, old):
            shutil.rmtree(leftover, ignore_errors=True)


def remove_drafts(folder: Path) -> None:
    """Clear what a killed process left. Call it only while holding the folder's lock."""
    for draft in list(folder.glob(f".*{PARTIAL}")):
        if draft.is_dir():
            shutil.rmtree(draft)
        else:
            draft.unlink()


def parse_object(text: str | bytes, where: object) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise UserError(f"{where} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise UserError(f"{where} must contain a JSON object.")
    return value


def read_json(path: Path) -> dict[str, Any]:
    return parse_object(path.read_bytes(), path)
