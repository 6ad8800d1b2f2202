"""results.jsonl: one score a line."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from pydantic import Field, PositiveInt

from lengthwise.runs import legend
from lengthwise.runs.legend import Metric
from lengthwise.runs.records import Record

Condition = dict[str, bool | int | float | str]


class Score(Record):
    """One line of results.jsonl. `low` and `high` bound a 95% interval, where there is one."""

    arm: str = ""
    seed: int | None = None
    task: str
    metric: str
    length: PositiveInt | None = None  # None for a task whose examples have their own lengths
    condition: Condition = {}
    value: float
    low: float | None = None
    high: float | None = None
    n: int
    meaning: Metric | None = Field(default=None, exclude=True, repr=False)  # kept in legend.json

    @property
    def about(self) -> Metric:
        return self.meaning or legend.of_old_results(self.task, self.metric)

    @property
    def is_detail(self) -> bool:
        return self.about.detail in self.condition

    @property
    def identity(self) -> tuple[object, ...]:
        condition = json.dumps(self.condition, sort_keys=True)
        return self.arm, self.seed, self.task, self.metric, self.length, condition

    @classmethod
    def read(cls, path: Path) -> list[Self]:
        known = legend.read(legend.beside(path))
        return [
            score.model_copy(update={"meaning": known.get(score.task, {}).get(score.metric)})
            for score in super().read(path)
        ]

    @classmethod
    def write(cls, path: Path, records: Iterable[Self]) -> None:
        scores, known = list(records), legend.read(legend.beside(path))
        for score in scores:
            if score.meaning is not None:
                known.setdefault(score.task, {})[score.metric] = score.meaning
        if known:
            legend.write(legend.beside(path), known)
        super().write(path, scores)


read, add, write = Score.read, Score.add, Score.write
