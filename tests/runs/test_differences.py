import numpy as np
import pytest
from scipy import stats

from lengthwise import UserError
from lengthwise.runs import differences, examples, intervals
from lengthwise.runs.results import Score

RNG = np.random.default_rng(0)


def side(hits, first_seed=0, **fields):
    fields = {"task": "t", "metric": "accuracy", "n": hits.shape[1], **fields}
    return [
        Score(seed=seed, value=own.mean(), examples=examples.pack(own), **fields)
        for seed, own in enumerate(hits, first_seed)
    ]


def draw(seeds, share):
    return (RNG.random((seeds, 400)) < share).astype(float)


def test_the_intervals_are_those_of_paired_t_tests():
    ours, theirs = draw(3, 0.9), draw(3, 0.5)
    found = differences.between(side(ours), side(theirs))
    assert found.value == pytest.approx(ours.mean() - theirs.mean())
    for estimate, axis in ((found.over_examples, 0), (found.over_seeds, 1)):
        wanted = stats.ttest_rel(ours.mean(axis), theirs.mean(axis)).confidence_interval()
        assert estimate[1:] == pytest.approx(tuple(wanted))
    assert found.verdict == "better"
    assert differences.between(side(theirs), side(ours)).verdict == "worse"


def test_other_seeds_are_compared_by_welchs_test():
    ours, theirs = draw(5, 0.9), draw(2, 0.5)
    found = differences.between(side(ours), side(theirs, 7))
    wanted = stats.ttest_ind(ours.mean(1), theirs.mean(1), equal_var=False).confidence_interval()
    assert found.over_seeds[1:] == pytest.approx(tuple(wanted))
    assert found.verdict == "too few seeds"


def test_one_lucky_seed_is_no_verdict():
    ours = np.vstack([draw(1, 1.0), draw(2, 0.5)])
    found = differences.between(side(ours), side(draw(3, 0.5)))
    assert found.over_examples.low > 0
    assert found.verdict == "no clear difference"


def test_examples_that_all_agree_are_not_taken_for_certainty():
    found = differences.between(side(np.ones((3, 2))), side(np.zeros((3, 2))))
    assert found.over_examples.low < 0
    assert differences.between(side(np.ones((3, 20))), side(np.zeros((3, 20)))).verdict == "better"


def test_scores_of_other_examples_are_not_compared():
    hits = draw(3, 0.5)
    assert differences.between(side(hits, of={"data": "a"}), side(hits, of={"data": "b"})) is None


def test_the_examples_of_a_ratio_give_its_interval_and_are_small():
    top, bottom = RNG.random(50), RNG.integers(1, 9, 50)
    unpacked = examples.unpack(examples.pack_ratio(top, bottom))
    assert intervals.mean(unpacked) == pytest.approx(intervals.ratio(top, bottom), rel=1e-5)
    assert len(examples.pack(RNG.random(1000) < 0.5)) < 500
    with pytest.raises(UserError, match="damaged"):
        examples.unpack("AAAA")
