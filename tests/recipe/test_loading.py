import pytest

from lengthwise import UserError
from lengthwise.recipe.loading import Overrides, load, study
from lengthwise.settings import parse_changes
from tests import small


def test_later_sources_win(tmp_path):
    base = {"extends": "lm-tiny", "train": {"length": 64, "clip": 2, "batch_size": 2}}
    small.write_recipe(tmp_path / "base.yaml", base)
    arms = {"wide": {"train.clip": 3, "train.batch_size": 3}}
    path = small.write_recipe(
        tmp_path / "mine.yaml", {"extends": "base.yaml", "study": {"arms": arms}}
    )
    changes = parse_changes(["train.batch_size=4", "train.optimizer.lr=3e-4"])
    recipe = load(f"{path}:wide", Overrides(steps=50, seed=7, changes=changes))
    train = recipe.train
    assert (recipe.name, recipe.arm, recipe.seed, train.optimizer.name) == (
        "mine",
        "wide",
        7,
        "muon",
    )
    assert (train.length, train.clip, train.batch_size, train.steps) == (64, 3, 4, 50)
    assert train.optimizer.lr == 3e-4


def test_only_keeps_some_inherited_arms(tmp_path):
    path = small.write_recipe(
        tmp_path / "a.yaml", {"extends": "ccq-tiny", "study": {"only": ["gla"]}}
    )
    assert list(study(path, Overrides()).arms) == ["gla"]
    with pytest.raises(UserError, match="Did you mean 'mamba2'"):
        study(path, Overrides(changes={"study.only": ["mamba"]}))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {stpes: 3}", "train.stpes. Did you mean 'steps'"),
        ("train: {steps: 4k}", "train.steps.*'4k'"),
        ("train: {steps: true}", "train: steps takes a number"),
        ("train: {steps: 1}\ntrain: {steps: 2}", "line 2.*repeated"),
        ("train: {phases: [{name: a, steps: 2000}, {name: b}]}", "phases take"),
        ("train: {phases: [{name: a}, {name: b}]}", "needs its steps"),
        ("train: {curriculum: {start: 2, metric: loss, at_most: 1}}", "no metric 'loss'"),
        ("data: {task: recall}\ntrain: {length: 8}", "cannot hold 8"),
        ("data: {task: joint}\ntrain: {length: 25}", "200 pairs"),
        ("data: {task: jiont}", "jiont"),
        ("model: {layers: [{mixer: gla, heads: 2}]}", "model.layers.0.heads"),
        ("study: {arms: {../up: {}}}", "study.arms"),
        ("extends: recipe.yaml", "extends itself"),
        ("version: 2", "Upgrade"),
        ("- a list", "sections"),
        ("", "sections"),
    ],
)
def test_a_mistake_is_named(text, message, tmp_path):
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load(tmp_path / "recipe.yaml")
