"""What the commands print on standard output."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Column, Table

from lengthwise import presets
from lengthwise.runs import results
from lengthwise.runs.comparisons import Comparison
from lengthwise.runs.folder import RunFolder
from lengthwise.runs.legend import Axis
from lengthwise.runs.results import Score

if TYPE_CHECKING:
    from lengthwise.report.summary import Summary

TEXT_WIDTH = 100
LEAST_HEADING_WIDTH = 10


def _table(labels: Iterable[str], figures: Iterable[str]) -> Table:
    right = (Column(heading, justify="right") for heading in figures)
    return Table(*labels, *right, box=None, pad_edge=False)


def _print(table: Table) -> None:
    # Wide enough that no figure is ever cut short.
    Console(markup=False, emoji=False, highlight=False, width=1000).print(table)


def print_scores(scores: Iterable[Score]) -> None:
    """Scores by head, depth and position are too many to print. The report has them."""
    from lengthwise.report.summary import decimals

    tasks: dict[str, dict[tuple[str, str, str, str], dict[int, float]]] = defaultdict(dict)
    plain = _table(["task", "metric", "arm", "condition"], ["score", "95% CI", "n"])
    for score in results.told_apart(list(scores)):
        condition = " ".join(f"{key}={value}" for key, value in score.condition.items())
        if score.learnt is False:
            condition = f"{condition} (not learnt)".strip()
        if score.length is None:
            interval = "" if score.low == score.high else f"{score.low:.3f} to {score.high:.3f}"
            figures = f"{score.value:.3f}", interval, str(score.n)
            plain.add_row(score.task, score.metric, score.arm, condition, *figures)
        elif score.about.axis is not Axis.POSITION and not score.is_detail:
            seed = "" if score.seed is None else str(score.seed)
            row = (score.metric, score.arm, seed, condition)
            tasks[score.task].setdefault(row, {})[score.length] = score.value
    if plain.row_count:
        _print(plain)
        print()
    for task, rows in tasks.items():
        lengths = sorted({length for values in rows.values() for length in values})
        table = _table([task, "arm", "seed", ""], map(str, lengths))
        metrics = [row[0] for row in rows]
        for row in sorted(rows, key=lambda row: metrics.index(row[0])):
            own = rows[row]
            # A small score, such as a gain, needs more digits.
            places = decimals(list(own.values()))
            table.add_row(*row, *(f"{own[n]:.{places}f}" if n in own else "" for n in lengths))
        _print(table)
        print()


def print_folder(path: Path) -> None:
    folder = RunFolder(path)
    print_scores(score for score in results.read(folder.results) if score.task != "probes")
    print_findings([path])
    print(f"Report: {folder.report}")


def print_in_words(path: Path) -> None:
    """The tables of a study's main metrics, and then what they say."""
    from lengthwise.report.sentences import sentences

    print_findings([path])
    for paragraph in sentences([path]):
        print(textwrap.fill(paragraph, TEXT_WIDTH, break_on_hyphens=False), end="\n\n")
    print(f"Report: {RunFolder(path).report}")


def print_findings(paths: list[Path], baseline: str | None = None) -> None:
    """The tables that a report opens with. One arm alone has nothing to be compared with."""
    from lengthwise.report.page import summaries

    for summary in summaries(paths, baseline):
        if len(summary.rows) > 1:
            _print_summary(summary)
            print()


def _print_summary(summary: "Summary") -> None:
    """A heading that is wider than its column's cells takes several lines."""
    headings = []
    for column, heading in enumerate(summary.headings):
        width = max([LEAST_HEADING_WIDTH, *(len(row[column]) for row in summary.rows)])
        headings.append(textwrap.fill(heading, width, break_long_words=False))
    table = _table(headings[: summary.labels], headings[summary.labels :])
    for row in summary.rows:
        table.add_row(*row)
    print(summary.title)
    _print(table)
    if summary.notes:
        print(textwrap.fill(" ".join(summary.notes), TEXT_WIDTH))


def print_comparisons(comparisons: list[Comparison], machine: dict[str, str]) -> None:
    from lengthwise.report.summary import of_comparisons

    print("; ".join(f"{key} {machine[key]}" for key in ("device", "instruction set", "torch")))
    _print_summary(of_comparisons(comparisons))


def print_presets() -> None:
    from lengthwise.recipe.lookup import arms

    margin = max(map(len, presets.names())) + 2
    for name in presets.names():
        print(f"{name:<{margin}}{presets.summary(name)}")
        if found := arms(name):
            words = textwrap.fill(
                f"Arms: {', '.join(found)}", TEXT_WIDTH - margin, break_on_hyphens=False
            )
            print(textwrap.indent(words, " " * margin))


def print_preset(name: str) -> None:
    """A preset as it was written, or one of its arms with every setting spelt out."""
    if ":" in name:
        from lengthwise.recipe.loading import load

        print(load(name).to_yaml(), end="")
    else:
        print(presets.path(name).read_text(encoding="utf-8"), end="")
