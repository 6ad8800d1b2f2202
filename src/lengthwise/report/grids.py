"""The scores that are not curves: heat maps, and tables of tasks that have no length."""

from collections import defaultdict
from dataclasses import dataclass, field

from lengthwise.report.gather import Line, Run, describe, named_scores
from lengthwise.runs.results import Score

# Of the figures that the geometry probe has for each head, those that get a map.
MAPPED = ("alignment_gap", "strength", "margin_change")


@dataclass
class HeatMap:
    """One arm's scores by two axes. A cell holds a score for each seed."""

    task: str
    metric: str
    setting: str
    across: str
    down: str
    cells: dict[tuple[float, float], list[Score]] = field(default_factory=lambda: defaultdict(list))

    @property
    def title(self) -> str:
        name = self.metric.replace("_", " ").capitalize()
        return f"{name} by {self.across.lower()} and {self.down.lower()}"

    @property
    def counts(self) -> list[int]:
        return sorted({sum(score.n for score in cell) for cell in self.cells.values()})


def heat_maps(runs: list[Run]) -> list[HeatMap]:
    found: dict[tuple[str, ...], HeatMap] = {}
    for arm, _, score in named_scores(runs):
        condition = dict(score.condition)
        if "depth" in condition and score.length:
            axes, cell = ("Length", "Depth"), (score.length, float(condition.pop("depth")))
        elif score.task == "geometry" and "head" in condition and score.metric in MAPPED:
            axes, cell = (
                ("Layer", "Head"),
                (int(condition.pop("layer", 0)), float(condition.pop("head"))),
            )
            condition["length"] = score.length or 0
        else:
            continue
        key = (score.task, score.metric, ", ".join([arm, *describe(condition).values()]), *axes)
        found.setdefault(key, HeatMap(*key)).cells[cell].append(score)
    return list(found.values())


@dataclass
class Table:
    """A row for each task and metric, and a column for each arm and condition."""

    rows: dict[tuple[str, str], dict[str, Line]] = field(default_factory=lambda: defaultdict(dict))

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(label for row in self.rows.values() for label in row))


def tables(runs: list[Run]) -> dict[str, Table]:
    found: dict[str, Table] = defaultdict(Table)
    for arm, _, score in sorted(named_scores(runs), key=lambda named: named[2].metric == "average"):
        if score.length is None:
            title = (
                "LongBench"
                if score.task.startswith("longbench")
                else "Language modelling and reasoning"
            )
            line = Line(arm, ", ".join(describe(score.condition).values()))
            row = found[title].rows[score.task, score.metric]
            row.setdefault(line.label, line).scores[0].append(score)
    return found
