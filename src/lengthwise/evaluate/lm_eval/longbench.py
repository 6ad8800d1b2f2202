"""LongBench's official scores. lm-eval has their parts, but first strips the prediction."""

from difflib import SequenceMatcher
from typing import Any

from lengthwise.evaluate.lm_eval.suites import LONGBENCH
from lengthwise.evaluate.lm_eval.tasks import quiet

FEW_SHOT = ("longbench_trec", "longbench_triviaqa", "longbench_samsum")


def score(task: str, row: dict[str, Any], prediction: str) -> float:
    """From 0 to 1, against the reference in `row["answers"]` that fits best."""
    with quiet():
        from lm_eval.tasks.longbench import metrics

    name = LONGBENCH[task]
    metric = _code_similarity if name == "code_sim_score" else getattr(metrics, name)
    if task in FEW_SHOT:
        prediction = prediction.lstrip("\n").partition("\n")[0]
    classes = row.get("all_classes")
    scores = (metric(prediction, answer, all_classes=classes) for answer in row["answers"])
    return float(max(scores, default=0))


def _code_similarity(prediction: str, answer: str, **_: object) -> float:
    """Of the first line that is code. lm-eval's figure moves if python-Levenshtein is installed."""
    lines = prediction.lstrip("\n").split("\n")
    code = next((line for line in lines if not any(mark in line for mark in ("`", "#", "//"))), "")
    return round(100 * SequenceMatcher(None, code, answer).ratio()) / 100
