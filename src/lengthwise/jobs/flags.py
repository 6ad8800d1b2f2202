"""Errors write an argument as `out` and a setting as `key=value`. Jobs spell those as flags."""

import os
import re
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from lengthwise.errors import StudyError, UserError
from lengthwise.files import require_unicode

FLAGS = {
    **{name: f"--{name}" for name in ("benchmarks", "data", "lengths", "limit", "out", "recipe")},
    **{name: f"--{name}" for name in ("baseline", "rounds", "steps", "threads", "workers")},
    "arms": "--arm",
    "imports": "--import",
}

P = ParamSpec("P")
R = TypeVar("R")


def in_flags(message: str) -> str:
    def spell(found: re.Match[str]) -> str:
        return f"--set {found[1]}" if "=" in found[1] else FLAGS.get(found[1], found[0])

    return re.sub(r"`([a-z_.]+(?:=[^`\s]+)?)`", spell, message)


def speaks_in_flags(job: Callable[P, R]) -> Callable[P, R]:
    @wraps(job)
    def run(*args: P.args, **named: P.kwargs) -> R:
        try:
            for value in (*args, *named.values()):
                for part in value if isinstance(value, list | tuple) else [value]:
                    if isinstance(part, str | os.PathLike):
                        require_unicode(os.fspath(part))
            return job(*args, **named)
        except (UserError, StudyError) as error:
            error.args = (in_flags(str(error)),)
            raise

    return run
