"""metrics.jsonl: one line for each logged step. Its format version is that of run.json."""

import json
import re
from pathlib import Path
from typing import Any

from lengthwise.errors import UserError
from lengthwise.files import parse_object, write_text

Row = dict[str, Any]


def append(path: Path, row: Row) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(row) + "\n")


def read(path: Path) -> list[Row]:
    """Every finished line. A run that is going on, or was killed, may have left half of one."""
    rows = []
    lines = path.read_bytes().split(b"\n")[:-1] if path.is_file() else []
    for number, line in enumerate(lines, 1):
        if line.strip():
            rows.append(parse_object(line, f"{path}, line {number},"))
            if not all(isinstance(rows[-1].get(key), int | float) for key in ("step", "loss")):
                raise UserError(f"{path}, line {number}, must have a step and a loss.")
    return rows


def last_step(path: Path) -> int:
    """How far a run has come, from the end of the file alone."""
    if not path.is_file():
        return 0
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 4096))
        steps = re.findall(rb'"step": (\d+),', file.read())
    return int(steps[-1]) if steps else 0


def rewind(path: Path, step: int) -> None:
    """Forget the steps after a checkpoint, since a resumed run takes them again."""
    write_text(path, "".join(json.dumps(row) + "\n" for row in read(path) if row["step"] <= step))
