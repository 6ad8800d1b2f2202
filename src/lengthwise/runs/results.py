"""results.jsonl: one score a line."""

import json
from collections.abc import Iterable
from pathlib import Path

from pydantic import ConfigDict, PositiveInt

from lengthwise.errors import UserError, check_version
from lengthwise.files import parse_object, write_text
from lengthwise.settings import Settings, validate

FORMAT_VERSION = 1

Condition = dict[str, bool | int | float | str]


class Score(Settings):
    """One line of results.jsonl. `low` and `high` bound a 95% interval, where there is one."""

    # A broken model's infinite perplexity is a result too.
    model_config = ConfigDict(allow_inf_nan=True)

    version: int = FORMAT_VERSION
    arm: str = ""
    seed: int | None = None
    task: str
    metric: str
    length: PositiveInt
    condition: Condition = {}
    value: float
    low: float | None = None
    high: float | None = None
    n: int

    @property
    def identity(self) -> tuple[object, ...]:
        """Scores that agree in this measure the same thing."""
        condition = json.dumps(self.condition, sort_keys=True)
        return self.arm, self.seed, self.task, self.metric, self.length, condition


def read(path: Path) -> list[Score]:
    scores = []
    for number, line in enumerate(path.read_bytes().splitlines() if path.is_file() else [], 1):
        if line.strip():
            where = f"{path}, line {number},"
            row = parse_object(line, where)
            check_version(row.get("version"), FORMAT_VERSION, where)
            try:
                scores.append(validate(Score, row))
            except UserError as error:
                raise UserError(f"{where} is not a score. {error}") from None
    return scores


def add(path: Path, scores: Iterable[Score]) -> None:
    """Add scores to a file. Each replaces an earlier score of the same thing."""
    rows = {score.identity: score for score in [*read(path), *scores]}
    write(path, rows.values())


def write(path: Path, scores: Iterable[Score]) -> None:
    write_text(path, "".join(json.dumps(score.model_dump()) + "\n" for score in scores))
