"""The figures in docs/figures. Each is a grid of panels, and a panel draws on one pair of axes."""

import hashlib
import json
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lengthwise.report.maps import head_map
from lengthwise.runs.heads import HeadMap
from scripts.manual import mechanisms
from scripts.manual.delays import HYBRIDS, JOINT
from scripts.manual.pages import DOCS
from scripts.manual.stored import RESULTS, Metric

FOLDER = DOCS / "figures"
BLUE = "#0072b2"
TRAINING_RANGE = {"color": "0.92", "linewidth": 0, "zorder": 0}
MOST_COLUMNS = 3
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "lengthwise",
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.titleweight": "bold",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}

Panel = Callable[[Axes], None]


def by_length(
    axes: Axes,
    *,
    title: str,
    metric: Metric,
    arms: dict[str, str],
    trained: int,
    condition: dict[str, object] | None = None,
    unit: str = "tokens",
    ylabel: str = "Accuracy",
    ylim: tuple[float, float] | None = (0, 1.05),
) -> None:
    """One line for each seed of each arm. `arms` has their labels, with the control first."""
    lengths = set()
    for index, (arm, label) in enumerate(arms.items()):
        look = {"color": BLUE, "linewidth": 1, "marker": "o", "markersize": 3}
        if index == 0:
            look |= {"linestyle": "--", "fillstyle": "none"}
        for number, curve in enumerate(metric.curves(arm, **(condition or {})).values()):
            axes.plot(list(curve), list(curve.values()), label=None if number else label, **look)
            lengths |= set(curve)
    left, right = min(lengths) / 1.25, max(lengths) * 1.08
    axes.axvspan(left, trained, **TRAINING_RANGE)
    axes.set(title=title, xscale="log", xlim=(left, right), ylabel=ylabel, ylim=ylim)
    axes.set_xlabel(f"Length in {unit} (trained up to {trained:,})")
    axes.set_xticks(sorted(lengths), [f"{length:,}" for length in sorted(lengths)])
    axes.minorticks_off()
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.22), ncols=2)


def pair(arm: str, title: str) -> Panel:
    """A hybrid of dat-small, with and without the delay."""
    arms = {arm: "Ordinary", f"{arm}-delayed": "Delayed"}
    return partial(by_length, title=title, metric=JOINT, arms=arms, trained=25, unit="pairs")


def running_sums(arm: str) -> list[dict[str, Any]]:
    """What scripts/running_sum.py stored of each seed."""
    runs = json.loads((RESULTS / "dat-small" / "running_sum.json").read_text("utf-8"))
    return [run for run in runs if run["arm"] == arm]


def over_pairs(axes: Axes, title: str, ylabel: str) -> None:
    axes.axvspan(0, 25, **TRAINING_RANGE)
    axes.set(title=title, xlabel="Pairs read (trained up to 25)", ylabel=ylabel, xlim=(0, 101))
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.22), ncols=2)


def decoded_sum(axes: Axes, *, arm: str, title: str) -> None:
    """The first seed, on the first example."""
    run = running_sums(arm)[0]
    true, decoded = np.array(run["true"]), np.array(run["decoded"])
    pairs = np.arange(1, len(true) + 1)
    axes.plot(pairs, true, "o", color="0.6", fillstyle="none", markersize=5, label="True sum")
    axes.plot(pairs, decoded, ".", color=BLUE, markersize=4, label="Decoded")
    over_pairs(axes, f"{title}: {(true == decoded).sum()} of {len(true)} right", "Sum modulo 10")


def decoding_accuracy(axes: Axes) -> None:
    for arm, label, style in (("", "Ordinary", "--"), ("-delayed", "Delayed", "-")):
        for number, run in enumerate(running_sums(f"hybrid-block{arm}")):
            look = {"color": BLUE, "linestyle": style, "linewidth": 1}
            pairs = np.arange(1, len(run["accuracy"]) + 1)
            axes.plot(pairs, run["accuracy"], label=None if number else label, **look)
    axes.set_ylim(0, 1.05)
    over_pairs(axes, "Every seed", "Accuracy of the probe")


FIGURES: dict[str, list[Panel]] = {
    "readme": [
        *(pair(arm, HYBRIDS[arm].formula) for arm in ("hybrid-block", "sandwich")),
        partial(
            by_length,
            title="SmolLM2-135M's KV cache",
            metric=Metric("convert-far", "cache", "cache_megabytes"),
            arms={"stock": "Stock", "convert-far": "Converted"},
            trained=8192,
            ylabel="MB",
            ylim=None,
        ),
    ],
    "dat": [
        *(pair(arm, hybrid.formula) for arm, hybrid in HYBRIDS.items()),
        pair("hybrid-block-no-key-shift", "Attn(x + LSTM(x)) without key_shift"),
    ],
    "running-sum": [
        partial(decoded_sum, arm="hybrid-block", title="Ordinary"),
        partial(decoded_sum, arm="hybrid-block-delayed", title="Delayed"),
        decoding_accuracy,
    ],
    "ccq": [mechanisms.ccq_in_a_plane, mechanisms.ccq_by_direction],
    "suffix-match": [mechanisms.suffix_match],
}


def draw(name: str) -> Figure:
    panels = FIGURES[name]
    with matplotlib.rc_context(STYLE):
        columns, rows = min(len(panels), MOST_COLUMNS), math.ceil(len(panels) / MOST_COLUMNS)
        figure = Figure(figsize=(max(7.5, 3.7 * columns), 3.1 * rows), layout="constrained")
        for number, panel in enumerate(panels, 1):
            panel(figure.add_subplot(rows, columns, number))
    return figure


def fingerprint(figure: Figure) -> str:
    """Of the plotted lines. Unlike the file's bytes, it does not depend on matplotlib's release."""
    digest = hashlib.sha256()
    for axes in figure.axes:
        digest.update(axes.get_title().encode())
        for line in axes.lines:
            digest.update(np.rint(1000 * line.get_xydata()).astype("<i8").tobytes())
    return digest.hexdigest()[:16]


def save_head_map() -> None:
    """As the report of that conversion draws it."""
    heads = HeadMap.read(RESULTS / "convert-far" / "heads.json")
    (FOLDER / "heads.svg").write_text(head_map(heads), "utf-8")


def save(name: str) -> None:
    figure = draw(name)
    with matplotlib.rc_context(STYLE):
        metadata = {"Date": None, "Identifier": fingerprint(figure)}
        figure.savefig(FOLDER / f"{name}.svg", metadata=metadata)
