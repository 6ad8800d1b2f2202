"""What a study found, in a sentence or two for each task. The demo ends with these."""

from pathlib import Path

from lengthwise.report import generalization
from lengthwise.report.findings import Row, findings, most_telling_first
from lengthwise.report.gather import read_runs
from lengthwise.report.pairs import baselines
from lengthwise.report.panels import Line, panels
from lengthwise.runs.differences import FEWEST_SEEDS


def sentences(paths: list[Path]) -> list[str]:
    """One paragraph for each task that was scored both in the training range and past it."""
    runs = read_runs(paths)
    found = panels(runs)
    paragraphs = []
    for finding in most_telling_first(findings(found, baselines(runs, found))):
        if any(generalization.is_tested(row.line) for row in finding.rows):
            arms = [_scores(row.line, finding.panel.unit) for row in finding.rows]
            verdicts = [_verdict(row, finding.longest) for row in finding.rows if row.difference]
            paragraphs.append(" ".join([f"{finding.panel.title}.", *arms, *verdicts]))
    return paragraphs


def _scores(line: Line, unit: str) -> str:
    """Each seed's, in the training range and at the line's longest length."""
    longest = max(line.scores)
    parts: list[str] = []
    for length in sorted({generalization.reference_length(line) or longest, longest}):
        by_seed = sorted(line.scores[length], key=lambda score: score.seed or 0)
        values = " / ".join(f"{score.value:.2f}" for score in by_seed)
        parts.append(f"{values} at {length:,} {'' if parts else unit}".strip())
    return f"{line.label} scores {', and '.join(parts)}."


def _verdict(row: Row, length: int) -> str:
    assert row.baseline is not None
    assert row.difference is not None
    names = row.line.label, row.baseline.label
    if len(set(row.line.seeds) & set(row.baseline.seeds)) < FEWEST_SEEDS:
        return "So few seeds cannot tell {} from {}.".format(*names)
    difference = f"{row.difference.value:+.2f}"
    return f"At {length:,}, {names[0]} differs by {difference}: {row.difference.verdict}."
