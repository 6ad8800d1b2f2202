"""How an arm, a sweep and the caller's changes combine with a recipe."""

import pytest

from lengthwise import UserError
from lengthwise.recipe.loading import Overrides, load, members
from tests import small

LR = "train.optimizer.lr"
NESTED = {"train": {"optimizer": {"lr": 0.01}}}


@pytest.fixture
def runs(tmp_path):
    def of(study, changes=None, **recipe):
        path = small.write_recipe(tmp_path / "a.yaml", {**small.PAIRS, **recipe, "study": study})
        return members(path, [], Overrides(changes=changes or {}))

    return of


def essentials(recipe):
    train = recipe.train
    return train.steps, train.length, train.optimizer.name, train.optimizer.lr


def test_a_nested_change_keeps_the_rest_of_its_section(runs):
    (in_an_arm,) = runs({"arms": {"a": NESTED}})
    (in_a_task,) = runs({"arms": {"a": {"train": {"clip": 2}}}, "tasks": {"t": NESTED}})
    (in_a_sweep,) = runs({"sweep": {"train.optimizer": [{"lr": 0.01}]}})
    (from_the_caller,) = runs({}, NESTED)
    for recipe in (in_an_arm, in_a_task, in_a_sweep, from_the_caller):
        assert essentials(recipe) == (8, 4, "muon", 0.01)
    assert in_a_task.train.clip == 2


def test_a_section_is_replaced_on_request(runs, tmp_path):
    fresh = {"train": {"_replace_": True, "length": 2}}
    assert essentials(*runs({"arms": {"a": fresh}})) == (1000, 2, "adamw", 3e-3)
    child = small.write_recipe(tmp_path / "b.yaml", {"extends": "a.yaml", **fresh})
    assert essentials(load(child)) == (1000, 2, "adamw", 3e-3)


def test_another_mixer_or_task_takes_none_of_the_old_ones_settings(runs):
    changes = {"model.layers.0": {"mixer": "lstm"}, "data": {"task": "parity"}}
    changes["model.layers.1"] = {"mixer": "attention", "positions": "none"}
    (recipe,) = runs({"arms": {"a": changes}})
    attention = {"mixer": "attention", "num_heads": 2, "positions": "none"}
    assert recipe.model.layers == [{"mixer": "lstm"}, attention]
    assert recipe.data.task == "parity"


@pytest.mark.parametrize(
    ("version", "steps", "told"), [(2, 1000, True), (3, 8, False), (None, 8, True)]
)
def test_no_file_changes_its_meaning_in_silence(version, steps, told, tmp_path, capsys):
    values = {**small.PAIRS, "study": {"arms": {"a": {"train": {"length": 2}}}}}
    path = tmp_path / f"of-version-{version}.yaml"
    small.write_recipe(path, {**values, "version": version} if version else values)
    assert load(f"{path}:a").train.steps == steps
    assert ("_replace_" in capsys.readouterr().err) == told


def test_a_file_of_version_2_may_hold_what_had_no_effect(tmp_path):
    rising = {"setting": "keys_in_use", "start": 2, "end": 8, "metric": "recall_accuracy"}
    rising |= {"at_least": 0.5, "only_for": ["joint"]}
    optimizer = {"name": "adamw", "muon_lr": 0.5, "lr_scale": {"lstm": 2, "attention": 3}}
    train = {**small.PAIRS["train"], "optimizer": optimizer, "task_curriculum": rising}
    study = {"arms": {"sum": {"data.task": "modulo_only"}}}
    path = small.write_recipe(
        tmp_path / "a.yaml", {**small.PAIRS, "version": 2, "train": train, "study": study}
    )
    train = load(path).train
    assert (train.optimizer.muon_lr, train.optimizer.lr_scale) == (0.02, {"attention": 3})
    assert train.task_curriculum.setting == "keys_in_use"
    assert load(f"{path}:sum").train.task_curriculum is None


def test_an_arm_keeps_its_own_value_of_a_swept_key(runs):
    arms = {"swept": {}, "dotted": {LR: 0.5}, "nested": {"train": {"optimizer": {"lr": 0.25}}}}
    found = runs({"sweep": {LR: [0.1, 0.2]}, "arms": arms})
    assert [(run.arm, run.train.optimizer.lr) for run in found] == [
        ("swept", 0.1),
        ("swept", 0.2),
        ("dotted", 0.5),
        ("nested", 0.25),
    ]


def test_a_sweep_does_not_switch_on_what_an_arm_has_switched_off(runs):
    arms = {"off": {"model.layers.0.ccq": False}, "on": {"model.layers.0.ccq": True}}
    found = runs({"sweep": {"model.layers.0.ccq.strength": [0.1, 0.2]}, "arms": arms})
    assert [run.model.layers[0]["ccq"] for run in found] == [
        False,
        {"strength": 0.1},
        {"strength": 0.2},
    ]


def test_a_later_seed_takes_the_place_of_the_studys(runs):
    study = {"seeds": [0, 1], "arms": {"a": {}, "b": {"seed": 9, LR: 0.1}}}
    assert [run.seed for run in runs(study, seed=3)] == [0, 1, 9]
    assert [run.seed for run in runs(study, {"seed": 5})] == [5, 5]


@pytest.mark.parametrize(
    ("study", "changes", "message"),
    [
        ({"arms": {"a": {}, "b": {LR: 0.5}}}, {LR: 0.1}, "a and b come out as the same runs"),
        ({"arms": {"a": {}, "b": {"train.steps": 8}}}, {}, "a and b come out as the same runs"),
        (
            {"arms": {"a": {"model.layers": [{"mixer": "lstm"}]}}},
            {"model.init_from": "some/model"},
            "model.layers, from the arm a, has no effect",
        ),
        (
            {"sweep": {"train.optimizer.muon_lr": [0.01, 0.02]}},
            {"train.optimizer.name": "adamw"},
            "muon_lr, from study.sweep, has no effect",
        ),
        ({"arms": {"a": {LR: 0.5, "study.sweep": {LR: [1, 2]}}}}, {}, "both sets .* and sweeps"),
        ({"arms": {"a": {"study.only": ["a"]}}}, {}, "cannot set study.only"),
        ({"arms": {"a": {LR: 0.5}}, "tasks": {"t": NESTED}}, {}, "both set train.optimizer.lr"),
    ],
)
def test_a_study_whose_setting_would_be_lost_is_refused(study, changes, message, runs):
    with pytest.raises(UserError, match=message):
        runs(study, changes)


def test_a_later_layer_overrides_what_a_file_set_for_another_choice(tmp_path):
    on_muon = {"extends": "dat-small", "train": {"optimizer": {"muon_also": ["lstm"]}}}
    path = small.write_recipe(tmp_path / "a.yaml", on_muon)
    assert load(path).train.optimizer.muon_also == ["lstm"]
    optimizer = load(path, Overrides(changes={"train.optimizer.name": "adamw"})).train.optimizer
    assert (optimizer.name, optimizer.muon_also) == ("adamw", [])
    tuned = load("lm-tiny", Overrides(changes={"model.init_from": "some/model"}))
    assert tuned.resolved()["model"] == {
        "init_from": "some/model",
        "add_ccq": False,
        "convert": None,
    }
