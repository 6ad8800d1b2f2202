"""results.jsonl: one score a line."""

import json

from pydantic import PositiveInt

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

    @property
    def identity(self) -> tuple[object, ...]:
        condition = json.dumps(self.condition, sort_keys=True)
        return self.arm, self.seed, self.task, self.metric, self.length, condition


read, add, write = Score.read, Score.add, Score.write
