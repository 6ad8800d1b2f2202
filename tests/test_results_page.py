"""The results page's tables of scores by length say what their results files say."""

import re
from collections import defaultdict
from functools import cache
from pathlib import Path

import pytest

from lengthwise.recipe.loading import Overrides, members
from lengthwise.runs import results

DOCS = Path(__file__).parents[1] / "docs"
TABLE = re.compile(r"^(\|.*\|)\n\|[-| ]+\|\n((?:\|.*\|\n)+)", re.M)
LENGTH = re.compile(r"(?:Joint, at )?(\d[\d,]*)(?: pairs)?")
PAPERS_FIGURE = re.compile(r"\*\(.*\)\*")


@cache
def curves():
    """Each stored curve as its arm, and its values by length and then by seed."""
    found = defaultdict(lambda: defaultdict(dict))
    for file in DOCS.glob("results/*/results.jsonl"):
        for score in results.read(file):
            key = score.arm, file, score.task, score.metric, str(score.condition)
            found[key][score.length][score.seed] = score.value
    return [(arm, curve) for (arm, *_), curve in found.items()]


def cells(line):
    return [cell.strip() for cell in line.strip("|").split("|")]


def rows():
    """Each row of ours as its label, and its printed values by length. Italics are the papers'."""
    for header, body in TABLE.findall((DOCS / "results.md").read_text("utf-8")):
        matches = [LENGTH.fullmatch(title) for title in cells(header)]
        lengths = {
            column: int(match[1].replace(",", "")) for column, match in enumerate(matches) if match
        }
        for row in map(cells, body.splitlines()):
            if lengths and not row[0].startswith("*"):
                printed = {
                    length: PAPERS_FIGURE.sub("", row[column]).strip().split(" / ")
                    for column, length in lengths.items()
                }
                yield pytest.param(row[0], printed, id=f"{cells(header)[0]}: {row[0]}")


def rounds_to(value, text):
    """A whole number is a percentage."""
    if "." not in text:
        value *= 100
    half_a_digit = 0.5 * 10 ** -len(text.partition(".")[2])
    return abs(value - float(text)) <= half_a_digit + 1e-9


def shows(curve, printed, seed):
    """Whether these are the curve's values: of one seed if it is named, and else of every seed."""
    for length, texts in printed.items():
        by_seed = curve.get(length, {})
        values = [by_seed[each] for each in sorted(by_seed) if seed in (None, each)]
        if len(values) != len(texts) or not all(map(rounds_to, values, texts)):
            return False
    return True


def stored(label, printed):
    arm, seed = re.match(r"`(.*?)`", label), re.search(r"seed (\d+)", label, re.I)
    return any(
        shows(curve, printed, int(seed[1]) if seed else None)
        for own, curve in curves()
        if arm is None or own == arm[1]
    )


@pytest.mark.parametrize(("label", "printed"), list(rows()))
def test_a_row_is_one_stored_curve_with_all_its_seeds(label, printed):
    assert stored(label, printed)


def test_a_wrong_digit_or_a_missing_seed_is_noticed():
    curve = {25: {0: 0.956, 1: 0.92}}
    assert shows(curve, {25: ["0.96", "0.92"]}, None)
    assert shows(curve, {25: ["92"]}, 1)
    assert not shows(curve, {25: ["0.95", "0.92"]}, None)
    assert not shows(curve, {25: ["0.96"]}, None)
    assert not shows(curve, {75: ["0.96", "0.92"]}, None)


@pytest.mark.parametrize("recipe", sorted(DOCS.glob("results/*/*.yaml")), ids=lambda p: p.name)
def test_a_stored_recipe_is_a_study_with_the_arms_of_its_results(recipe):
    arms = {run.arm for run in members(recipe, [], Overrides())}
    assert {score.arm for score in results.read(recipe.with_name("results.jsonl"))} <= arms
