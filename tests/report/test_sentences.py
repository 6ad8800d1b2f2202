from lengthwise.report.sentences import sentences
from tests.report.folders import member


def test_each_seed_is_told_with_the_verdict(tmp_path):
    for seed, far in enumerate([0.1, 0.2, 0.15]):
        member(tmp_path, "plain", seed, [0.98, 0.5, far])
        member(tmp_path, "late", seed, [1.0, 1.0, 0.9], baseline="plain")
    (paragraph,) = sentences([tmp_path])
    assert "plain scores 0.98 / 0.98 / 0.98 at 8 pairs, and 0.10 / 0.20 / 0.15 at 32." in paragraph
    assert "late scores 1.00 / 1.00 / 1.00 at 8 pairs, and 0.90 / 0.90 / 0.90 at 32." in paragraph
    assert paragraph.endswith("At 32, late differs by +0.75: better.")


def test_one_seed_suggests_no_gain(tmp_path):
    member(tmp_path, "plain", 0, [1.0, 0.5, 0.1])
    member(tmp_path, "late", 0, [1.0, 1.0, 0.9], baseline="plain")
    (paragraph,) = sentences([tmp_path])
    assert paragraph.endswith("So few seeds cannot tell late from plain.")


def test_a_run_that_was_not_scored_past_its_training_length_has_nothing_to_say(tmp_path):
    member(tmp_path, "plain", 0, [1.0])
    assert sentences([tmp_path]) == []
