"""The results in docs/results, which stand without their runs."""

from pathlib import Path

import pytest

from lengthwise import jobs

STORED = Path(__file__).parents[2] / "docs" / "results"


@pytest.mark.parametrize("study", ["dat-far", "state-far"])
def test_a_report_does_not_guess_what_the_lengths_count(study, tmp_path):
    page = jobs.report(STORED / study, out=tmp_path / "page.html").read_text("utf-8")
    assert "A length is held" in page
    assert "Lengths are in" not in page
    assert "Length (tokens)" not in page
