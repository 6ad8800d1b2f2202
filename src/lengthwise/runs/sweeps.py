"""Which point of its grid stands for each arm of a sweep. Only validation decides."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from lengthwise.runs import metrics
from lengthwise.runs.folder import RunFolder

LAST_LOSSES = 10  # logged steps, whose mean breaks a tie


@dataclass
class Point:
    """One arm at one set of the swept values, on all of its seeds."""

    arm: str
    values: dict[str, Any]
    folders: list[RunFolder] = field(default_factory=list)
    validations: list[dict[str, Any]] = field(default_factory=list)  # of the runs that finished
    chosen: bool = False

    @property
    def metric(self) -> str:
        return str(self.validations[0]["metric"]) if self.validations else ""

    @property
    def validation(self) -> float | None:
        return fmean(v["value"] for v in self.validations) if self.validations else None

    def merit(self) -> tuple[int, float, float]:
        """A point that failed on a seed comes after those that did not."""
        if self.validation is None or math.isnan(self.validation):
            return 0, 0.0, 0.0
        sign = -1 if self.validations[0]["better"] == "lower" else 1
        logs = (metrics.read(folder.metrics)[-LAST_LOSSES:] for folder in self.folders)
        loss = fmean([row["loss"] for log in logs for row in log] or [math.inf])
        return len(self.validations), sign * self.validation, -loss


def grid(study: RunFolder) -> list[Point]:
    """The points of each arm that was swept, with its best one marked."""
    arms: dict[str, dict[str, Point]] = defaultdict(dict)
    for folder in study.members():
        info = folder.read_info()
        arm, values = str(info.get("arm", folder.path.parent.name)), info.get("swept") or {}
        point = arms[arm].setdefault(folder.path.parent.name, Point(arm, values))
        point.folders.append(folder)
        if info.get("finished") and info.get("validation"):
            point.validations.append(info["validation"])
    found = []
    for points in (list(own.values()) for own in arms.values()):
        if any(point.values for point in points):
            max(points, key=Point.merit).chosen = True
            found += points
    return found


def reported(study: RunFolder) -> list[RunFolder]:
    """The study's runs, without those that lost their sweep."""
    lost = {folder.path for point in grid(study) if not point.chosen for folder in point.folders}
    return [folder for folder in study.members() if folder.path not in lost]
