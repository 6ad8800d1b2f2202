"""CCQ on moments that fade."""

import pytest
import torch

from lengthwise import ops
from tests.ops import oracle
from tests.ops.problems import Problem, assert_near, with_gradients


def problem(op="ccq_steps", **shape):
    """The inputs and the options."""
    drawn = Problem(op, initial=False, **shape)
    g = -0.5 * torch.rand_like(drawn.inputs["strength"])
    return {**drawn.inputs, "g": g}, drawn.options


def at(inputs, tokens):
    return {name: x[:, tokens] for name, x in inputs.items()}


@pytest.mark.parametrize(
    ("op", "shape"),
    [
        ("ccq_steps", {"T": 70}),
        ("ccq_uncentered", {"masked": True}),
        ("ccq", {"lengths": (5, 0, 20), "K": 5}),
    ],
)
def test_outputs_and_gradients_are_those_of_weighted_means(backend, op, shape):
    inputs, options = problem(op, **shape)
    exact = {name: x.double() for name, x in inputs.items()}
    expected = with_gradients(lambda x: [oracle.fading_ccq(**x, **options)], exact)
    actual = with_gradients(lambda x: ops.fading_ccq(**x, **options, backend=backend)[:1], inputs)
    for name in expected:
        assert_near(actual[name], expected[name], name=name)


def test_with_no_decay_it_is_ccq():
    inputs, options = problem()
    g = inputs.pop("g")
    steady = ops.ccq(**inputs, **options)[0]
    assert_near(ops.fading_ccq(**inputs, g=0 * g, **options)[0], steady)
    assert (ops.fading_ccq(**inputs, g=g, **options)[0] - steady).abs().max() > 0.01


def test_pieces_and_steps_go_on_from_a_state(backend):
    inputs, options = problem(T=12)
    mask = torch.ones(2, 12, dtype=torch.bool)
    mask[0, 9] = False
    inputs["mask"], options["backend"] = mask, backend
    whole, _ = ops.fading_ccq(**inputs, **options)

    moments, pieces = None, []
    for tokens in (slice(0, 3), slice(3, 8)):
        piece, moments = ops.fading_ccq(
            **at(inputs, tokens), **options, initial_state=moments, output_final_state=True
        )
        pieces.append(piece)
    for t in range(8, 12):
        pieces.append(ops.fading_ccq_step(**at(inputs, t), moments=moments, **options)[:, None])
    assert_near(torch.cat(pieces, 1), whole)


def test_a_pad_may_hold_anything():
    inputs, options = problem(masked=True)
    spoilt = {name: x.clone() for name, x in inputs.items()}
    for x in spoilt.values():
        x[~options["mask"]] = torch.nan
    clean, dirty = (
        with_gradients(lambda x: ops.fading_ccq(**x, **options)[:1], each)
        for each in (inputs, spoilt)
    )
    torch.testing.assert_close(dirty, clean)


def test_bf16_inputs_keep_their_moments_in_fp32():
    inputs, options = problem()
    rounded = {name: x.bfloat16() for name, x in inputs.items()}
    with torch.autocast(inputs["q"].device.type, torch.bfloat16):
        clean, moments = ops.fading_ccq(**rounded, **options, output_final_state=True)
    widened = {name: x.float() for name, x in rounded.items()}
    wanted, wanted_moments = ops.fading_ccq(**widened, **options, output_final_state=True)
    torch.testing.assert_close(clean, wanted.bfloat16())
    torch.testing.assert_close(moments.second, wanted_moments.second)


def test_the_other_kind_of_moments_is_refused():
    inputs, _ = problem()
    _, fading = ops.fading_ccq(**inputs, output_final_state=True)
    with pytest.raises(TypeError, match="must be FadingMoments, got KeyMoments"):
        ops.fading_ccq(**inputs, initial_state=ops.KeyMoments.zeros(2, 2, 8))
    del inputs["g"]
    with pytest.raises(TypeError, match="must be KeyMoments, got FadingMoments"):
        ops.ccq(**inputs, initial_state=fading)


def test_a_decay_by_channel_is_refused():
    inputs, _ = problem()
    with pytest.raises(ValueError, match=r"g must have shape \[B=2, T=37, H=2\]"):
        ops.fading_ccq(**inputs | {"g": -inputs["k"].abs()})
