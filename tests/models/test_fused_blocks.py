"""Training by the fused halves of a block gives the loss and the gradients of its modules."""

from copy import deepcopy

import pytest
import torch

from lengthwise.ops.backends.native import block_ops
from lengthwise.tokens import IGNORE
from tests import zoo
from tests.models.test_fast_paths import CHANGES
from tests.ops.problems import assert_near

PLAIN = {"mixer": "attention", "num_heads": 2}
SHIFTED = {**PLAIN, "key_shift": True}
BARE_LSTM = {**zoo.LSTM, "mlp": False, "residual": False}
# The layers, and how many of their attentions are fused.
MODELS = {
    "rope": ([{**PLAIN, "repeat": 2}], 2),
    "nope": ([{**SHIFTED, "positions": "none", "mlp": False}], 1),
    "grouped": ([{**SHIFTED, "num_heads": 4, "num_kv_heads": 2, "head_dim": 6, "window": 5}], 1),
    "scaled rope": ([{**PLAIN, "rotary_dim": 4, "rope_gain": 1.3, "rope_factors": [1, 3]}], 1),
    "hybrid block": ([zoo.LSTM, {**SHIFTED, "repeat": 2}], 2),
    "lstm last": ([SHIFTED, BARE_LSTM], 1),
    "parallel": ([{"parallel": [[BARE_LSTM], [SHIFTED, PLAIN]], "mlp": True}], 2),
    "bias": ([{**PLAIN, "o_bias": True, "mlp_bias": True}], 0),
    "norms after": ([{**PLAIN, "norm": "after"}], 0),
    "no norm": ([{**PLAIN, "norm": False}], 0),
    "no residual": ([{**PLAIN, "residual": False}], 0),
    "copy head": ("copying", 0),
}


def batch(first_target):
    ids, targets = zoo.tokens(3, 21), zoo.tokens(3, 21)
    targets[:, :first_target] = targets[1, -3:] = IGNORE
    return {"input_ids": ids, "targets": targets, "output_logits": False}


def gradients(model, arguments):
    model.zero_grad()
    loss = model(**arguments).loss
    loss.backward()
    return {"loss": loss} | {n: p.grad for n, p in model.named_parameters() if p.requires_grad}


def assert_same(found, wanted, tolerance=1e-4):
    assert found.keys() == wanted.keys()
    for name in wanted:
        assert_near(found[name], wanted[name], tolerance, name, floor=1e-3)


def assert_like_fp64(model, arguments):
    assert_same(gradients(model, arguments), gradients(deepcopy(model).double(), arguments))


@pytest.fixture
def fused_queries(monkeypatch):
    """For each fused attention that has run, the tokens that it gave an output."""
    counts, apply = [], block_ops.Attention.apply

    def counting(norm, x, gain, heads, *weights):
        counts.append(heads.queries)
        return apply(norm, x, gain, heads, *weights)

    monkeypatch.setattr(block_ops.Attention, "apply", counting)
    return counts


@pytest.mark.parametrize("first_target", [0, 13, 20])
@pytest.mark.parametrize("name", MODELS)
def test_the_gradients_are_those_of_the_modules(native, fused_queries, name, first_target):
    layers, fused = MODELS[name]
    model, arguments = zoo.model(layers).train(), batch(first_target)
    found = gradients(model, arguments)
    assert len(fused_queries) == fused
    # With logits, no block may skip a token.
    assert_same(found, gradients(model.double(), {**arguments, "output_logits": True}))


@pytest.mark.parametrize("name", zoo.MIXERS)
def test_every_mixer_trains_as_it_does_unfused(name):
    model, arguments = zoo.model(name).train(), batch(7)
    found = gradients(model, arguments)
    assert_same(found, gradients(model.double(), {**arguments, "output_logits": True}), 1e-3)


def test_only_the_last_block_skips_and_only_for_a_loss_alone(native, fused_queries):
    model, arguments = zoo.model(MODELS["rope"][0]), batch(13)
    model(**arguments)
    assert fused_queries == [21, 8]
    for wanted in ("output_logits", "output_hidden_states"):
        model(**{**arguments, wanted: True})
        assert fused_queries[-2:] == [21, 21]
    model.model.norm.register_forward_hook(lambda *args: None)
    model(**arguments)
    assert fused_queries[-2:] == [21, 21]


def test_switches_masks_and_packing_apply():
    model, arguments = zoo.model(MODELS["rope"][0]), batch(13)
    exact = deepcopy(model).double()
    for switches in ({"temperature": 2.0}, {"window": 4}):
        with model.overridden(**switches), exact.overridden(**switches):
            assert_same(gradients(model, arguments), gradients(exact, arguments))
    with model.narrowed(3), exact.narrowed(3):
        assert_same(gradients(model, arguments), gradients(exact, arguments))
    assert_like_fp64(model, {**arguments, "attention_mask": torch.rand(3, 21) < 0.7})
    packed = {name: arguments[name].view(1, -1) for name in ("input_ids", "targets")}
    assert_like_fp64(model, {**arguments, **packed, "cu_seqlens": torch.tensor([0, 9, 30, 63])})


@pytest.mark.parametrize("frozen", ["k_proj", "down_proj", "mlp.", "attn.", "norm", "embeddings"])
def test_frozen_parameters_leave_the_others_their_gradients(frozen):
    model = zoo.model(MODELS["hybrid block"][0])
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(frozen not in name)
    assert_like_fp64(model, batch(13))


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(
    "part", ["attn", "attn.shift_proj", "attn_norm", "mlp", "mlp.down_proj", "mlp_norm"]
)
def test_the_user_s_code_runs(part, change):
    model, arguments = zoo.model([SHIFTED]), batch(13)
    before = model(**arguments).loss
    parent, _, name = f"model.layers.0.{part}".rpartition(".")
    CHANGES[change](model.get_submodule(parent), name)
    with torch.no_grad():
        plain = model(**arguments).loss
    assert not torch.allclose(plain, before, atol=1e-4)
    zoo.close(model(**arguments).loss, plain)


def test_under_autocast_it_is_as_near_to_fp64_as_the_modules(native, fused_queries):
    model, arguments = zoo.model(MODELS["hybrid block"][0]), batch(13)
    wanted = gradients(deepcopy(model).double(), arguments)

    def error():
        model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(**arguments).loss
        loss.backward()
        errors = [
            (p.grad - wanted[n]).norm() / wanted[n].norm() for n, p in model.named_parameters()
        ]
        return sum(errors)

    fused = error()
    assert fused_queries == [21, 8]
    model.set_backend("torch")
    assert 0.3 * error() < fused < 1.5 * error()


def test_targets_that_are_longer_than_the_input_are_refused():
    with pytest.raises(ValueError, match="must have the input's shape"):
        zoo.model([PLAIN])(**{**batch(2), "input_ids": zoo.tokens(3, 9)})


def test_a_second_derivative_is_refused(native):
    model = zoo.model([PLAIN])
    weight = model.blocks()[0].attn.q_proj.weight
    (gradient,) = torch.autograd.grad(model(**batch(0)).loss, weight, create_graph=True)
    with pytest.raises(RuntimeError, match="cannot differentiate twice"):
        torch.autograd.grad(gradient.square().sum(), weight)
