"""The manual's tables, figures and reference are those that the results and the code give now."""

import json
import re

import pytest
from matplotlib.figure import Figure

from scripts.manual import figures, filled
from scripts.manual.pages import BLOCK, DOCS, MAKERS, PAGES
from scripts.manual.stored import RESULTS, Metric, number

STALE = "It is out of date. Run `make docs`."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_is_up_to_date(page):
    text = page.read_text("utf-8")
    assert text == filled(text), STALE


@pytest.mark.parametrize("name", figures.FIGURES)
def test_a_figure_is_up_to_date(name):
    stored = (figures.FOLDER / f"{name}.svg").read_text("utf-8")
    assert figures.fingerprint(figures.draw(name)) in stored, STALE


def test_a_panel_has_a_line_for_each_seed_under_its_condition():
    metric = Metric("ccq-steps", "recall", "recall_accuracy")
    axes = Figure().subplots()
    arms = {"gdn-steps": "GDN", "gla-steps": "GLA"}
    figures.by_length(
        axes, title="", metric=metric, arms=arms, trained=96, condition={"ccq": False}
    )
    curves = list(axes.lines)
    assert [line.get_linestyle() for line in curves] == 3 * ["--"] + 3 * ["-"]
    at_1536 = metric.at("gla-steps", 1536, ccq=False)
    assert [line.get_ydata()[-1] for line in curves[3:]] == list(at_1536.values())


def test_every_generated_block_is_on_a_page():
    shown = {
        name.split()[0] for page in PAGES for _, name in BLOCK.findall(page.read_text("utf-8"))
    }
    assert shown == set(MAKERS)


def test_a_block_is_rewritten_from_the_stored_scores_and_the_prose_stays():
    lines = (RESULTS / "dat-delay" / "results.jsonl").read_text("utf-8").splitlines()
    at_75 = {
        score["seed"]: score["value"]
        for score in map(json.loads, lines)
        if (score["arm"], score["metric"], score["length"]) == ("delay-1000", "joint_accuracy", 75)
    }
    page = filled("Before.\n\n<!-- generated: dat_delay -->\n| 1,000 | 7 | 7 |\n\nAfter.\n")
    (cell,) = re.findall(r"^\| 1,000 \| .+? \| (.+?) \|", page, re.M)
    assert [float(value) for value in cell.split(" / ")] == pytest.approx(
        [at_75[0], at_75[1]], abs=0.0051
    )
    assert page.startswith("Before.\n\n")
    assert page.endswith(" |\n\nAfter.\n")


def test_a_score_under_another_condition_or_of_two_samples_is_not_taken():
    recall = Metric("ccq-steps", "recall", "recall_accuracy")
    assert recall.at("gla-steps", 384) != recall.at("gla-steps", 384, ccq=False)
    with pytest.raises(LookupError, match="has 0 scores"):
        recall.at("gla-steps", 384, window=8)
    with pytest.raises(LookupError, match="has 6 scores"):
        Metric("lm-far", "perplexity", "bits_per_byte").at("lm-far", 512, corpus="test")


@pytest.mark.parametrize(
    ("value", "text"),
    [(23 / 40, "+0.58"), (-0.125, "−0.13"), (-0.001, "0.00"), (1234, "+1,234.00")],
)
def test_a_difference_is_rounded_and_signed(value, text):
    assert number(value, 2, signed=True) == text


def test_the_reference_has_defaults_and_a_meaning_for_every_setting():
    commands, settings, python = (
        (DOCS / f"{name}.md").read_text("utf-8") for name in ("commands", "settings", "python")
    )
    assert "| `--rounds` | bench | `7` |" in commands
    assert "| `train.optimizer.momentum` | `0.95` | Muon's |" in settings
    assert "**`LSTM`**`(hidden_size)`" in python
    assert re.findall(r"^\| `(\S+)` \|.*\|  \|$", settings, re.M) == []
