"""The recipes that ship with the package."""

from pathlib import Path

from lengthwise.errors import UserError, suggest

FOLDER = Path(__file__).parent


def names() -> list[str]:
    return sorted(file.stem for file in FOLDER.glob("*.yaml"))


def path(name: str) -> Path:
    if name not in names():
        raise UserError(f"There is no preset or recipe file {name!r}. {suggest(name, names())}")
    return FOLDER / f"{name}.yaml"


def summary(name: str) -> str:
    """The comment on a preset's first line."""
    return path(name).read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
