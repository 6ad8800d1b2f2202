"""Puts the charts and tables on one page."""

import re
from base64 import b64encode
from collections import defaultdict
from datetime import timedelta
from pathlib import Path

from jinja2 import Environment, PackageLoader

from lengthwise.report import charts, grids
from lengthwise.report.gather import Run, arm_names, panels, read_runs

EXPLANATIONS = {
    "perplexity": "Each document is cut into windows of this length. Lower is better.",
    "bits_per_byte": "The same loss by the byte of text, so that tokenizers compare.",
    "same_target_perplexity": "The same target tokens, under each length of context.",
    "same_target_bits_per_byte": "The same target tokens, under each length of context.",
    "context_gain": "Bits per byte saved on those targets, against the shortest context. "
    "Above zero, context helps.",
    "joint_accuracy": "Both answers are right. The recall follows the model's own sum.",
    "running_sum_accuracy": "A linear read-out of the sum so far, fitted at the training length.",
    "attention_weight": "The weight that the best head gives to the right value.",
    "attention_margin": "That head's score for the right value, less its best for another token.",
    "loss_by_position": "Nats a token in the longest windows, since the point before.",
    "accuracy": "The share of answers that hold the hidden value.",
    "alignment": "The share of a centred key that lies in the covariance's top 16 eigenvectors.",
    "alignment_gap": "The needle's alignment less the distractors'. CCQ expects it below zero.",
    "strength": "CCQ's λ, averaged over the prompt.",
    "margin": "The last unit query's score for the needle's value, less that for a distractor.",
    "margin_change": "What CCQ adds to that margin. Above zero, it helps.",
}


def render(paths: list[Path]) -> tuple[str, dict[str, str]]:
    """The page, and its charts of scores as SVG, each under a name that is safe for a file."""
    runs = read_runs(paths)
    suffixes = arm_names(runs)
    named = [(run.arm + suffixes[run.folder.path], run) for run in runs]
    found = panels(runs)
    arms = [name for name, _ in named] + [arm for panel in found for arm, _ in panel.lines]
    look = charts.looks(list(dict.fromkeys(arms)))

    sections, maps, figures = defaultdict(list), defaultdict(list), {}
    for panel in found:
        chart = charts.score_chart(panel, look)
        sections[panel.task].append((panel, chart))
        figures[_file_name(panel.task, panel.metric, panel.setting)] = chart
    for grid in grids.heat_maps(runs):
        chart = charts.heat_map(grid)
        sections.setdefault(grid.task, [])
        maps[grid.task].append((grid, chart))
        figures[_file_name(grid.task, grid.title.lower(), grid.setting)] = chart
    # Losses on different tasks do not belong on one axis.
    by_task: dict[str, list[tuple[str, Run]]] = defaultdict(list)
    for name, run in named:
        if run.log:
            by_task[str(run.info.get("task", "text"))].append((name, run))
    curves = []
    for task, group in by_task.items():
        curves.append((f"Loss on {task}", charts.loss_chart(group, look)))
        logged = [key for _, run in group for row in run.log for key in row.get("validation", {})]
        if logged:
            metric = "bits_per_byte" if "bits_per_byte" in logged else logged[0]
            curves.append((f"Validation on {task}", charts.validation_chart(group, metric, look)))

    environment = Environment(loader=PackageLoader(__package__, "."), autoescape=True)
    environment.filters.update(image=_image, number=_number, clock=_clock)
    page = environment.get_template("page.html").render(
        title=", ".join(path.resolve().name for path in paths),
        runs=named,
        sections=sections,
        maps=maps,
        tables=grids.tables(runs),
        curves=curves,
        explanations=EXPLANATIONS,
    )
    return page, figures


def _file_name(*parts: str) -> str:
    return "-".join(re.findall(r"\w+", " ".join(parts)))


def _image(svg: str) -> str:
    return f"data:image/svg+xml;base64,{b64encode(svg.encode()).decode()}"


def _number(value: float) -> str:
    size = abs(value)
    if size >= 1e6:
        return f"{value:.2e}"
    return f"{value:,.{1 if size >= 100 else 2 if size >= 10 else 4 if 0 < size < 0.01 else 3}f}"


def _clock(seconds: object) -> str:
    return str(timedelta(seconds=round(seconds))) if isinstance(seconds, int | float) else ""
