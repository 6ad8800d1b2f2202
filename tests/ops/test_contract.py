"""What every backend of every op must do: match the fp64 loop in all outputs and gradients."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.ops.problems import (
    OPS,
    RULES,
    Problem,
    assert_matches_oracle,
    assert_near,
    large,
    with_gradients,
)

every_op = pytest.mark.parametrize("op", OPS)


@every_op
@pytest.mark.large
@settings(
    max_examples=20,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.differing_executors],
)
@given(
    shape=st.fixed_dictionaries(
        {
            "B": st.integers(1, 3),
            "T": st.integers(1, 70),
            "H": st.integers(1, 3),
            "group": st.integers(1, 3),
            "K": st.integers(2, 40),
            "V": st.integers(1, 90),
            "masked": st.booleans(),
            "lengths": st.none() | st.lists(st.integers(0, 40), min_size=1, max_size=4),
            "initial": st.booleans(),
            "decay": st.sampled_from([0.0, 0.02, 1.0]),
            "seed": st.integers(0, 1000),
            "layouts": st.sampled_from([False, True]),
        }
    )
)
def test_random_problems(backend, op, shape):
    assert_matches_oracle(Problem(op, **shape), backend)


@every_op
@pytest.mark.parametrize("T", [0, 1, 65, *large(2, 15, 17, 63)])
def test_ragged_last_chunk(backend, op, T):
    assert_matches_oracle(Problem(op, T=T), backend)


@every_op
@pytest.mark.parametrize(
    "shape",
    [
        {"H": 3, "K": 5, "V": 7},
        {"H": 2, "group": 2},
        {"K": 1, "V": 1},
        {"H": 1, "lengths": (70, 0, 3, 9), "masked": True},
        *large(
            {"B": 1, "H": 1, "K": 80, "V": 200, "T": 150},
            {"B": 2, "H": 1, "T": 256, "initial": False},
            {"B": 3, "H": 1, "T": 200, "masked": True},
            {"H": 1, "lengths": (100, 129, 0, 3, 270), "masked": True},
            {"H": 1, "lengths": (127, 130, 257)},
            {"B": 1, "H": 1, "K": 32, "V": 144, "T": 140},
        ),
    ],
    ids=str,
)
def test_odd_sizes_and_many_saved_states(backend, op, shape):
    assert_matches_oracle(Problem(op, **shape), backend)


@pytest.mark.parametrize("op", RULES)
def test_gradients_stay_accurate_under_strong_decay(backend, op, request):
    if backend == "triton":
        reason = "fla-core gets g's gradient as a difference, which loses a small one"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
    problem = Problem(op, T=70)
    problem.inputs["g"] -= 10
    assert_matches_oracle(problem, backend)


@every_op
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.bfloat16, 2**-7), (torch.float16, 2**-10)], ids=str
)
def test_half_precision_only_rounds_the_results(backend, op, dtype, tolerance):
    if (backend, dtype) == ("triton", torch.bfloat16) and torch.cuda.is_available():
        pytest.skip("A GPU also rounds its products' factors: see test_bf16_products.")
    problem = Problem(op, group=2, initial=False)
    problem.inputs = {name: x.to(dtype) for name, x in problem.inputs.items()}
    if problem.is_ccq:
        problem.inputs["strength"] = problem.inputs["strength"].float()
    exact = {name: x.double() for name, x in problem.inputs.items()}
    expected = with_gradients(problem.expect, exact)
    actual = with_gradients(lambda inputs: problem.run(backend, inputs), problem.inputs)
    for name in expected:
        assert_near(actual[name], expected[name], tolerance, name)
    assert_near(actual["output 1"], expected["output 1"], name="the state is fp32")
    assert (actual["output 0"].dtype, actual["output 1"].dtype) == (dtype, torch.float32)


@every_op
@pytest.mark.parametrize("name", ["reference", "torch", None])
def test_double_precision(name, op):
    problem = Problem(op, masked=True)
    problem.inputs = {name: x.double() for name, x in problem.inputs.items()}
    assert assert_matches_oracle(problem, name, 1e-10)["output 1"].dtype == torch.float64


@every_op
def test_masked_tokens_may_hold_anything(backend, op):
    problem = Problem(op, masked=True, initial=False)
    clean = with_gradients(lambda inputs: problem.run(backend, inputs), problem.inputs)
    for x in problem.inputs.values():
        x[~problem.options["mask"]] = torch.nan
    dirty = with_gradients(lambda inputs: problem.run(backend, inputs), problem.inputs)
    torch.testing.assert_close(dirty, clean, rtol=0, atol=0)


@every_op
def test_any_strides(backend, op):
    def scatter(x):
        reverse = list(range(x.ndim))[::-1]
        return torch.stack([x.permute(reverse)] * 2, -1)[..., 1].permute(reverse)

    problem = Problem(op, masked=True, group=2)
    expected = with_gradients(lambda inputs: problem.run(backend, inputs), problem.inputs)
    problem.options["mask"] = scatter(problem.options["mask"])
    strided = {name: scatter(x) for name, x in problem.inputs.items()}
    torch.testing.assert_close(with_gradients(lambda x: problem.run(backend, x), strided), expected)


@every_op
def test_inputs_are_neither_changed_nor_aliased(backend, op):
    for T in (0, 5):
        problem = Problem(op, T=T)
        before = {name: x.clone() for name, x in problem.inputs.items()}
        for output in problem.run(backend, problem.inputs):
            output.zero_()
        torch.testing.assert_close(problem.inputs, before, rtol=0, atol=0)


@every_op
def test_autocast_changes_nothing(backend, op):
    problem = Problem(op)
    with torch.autocast("cpu", torch.bfloat16):
        actual = problem.run(backend, problem.inputs)
    torch.testing.assert_close(actual, problem.run(backend, problem.inputs), rtol=0, atol=0)


@every_op
def test_an_empty_batch(backend, op):
    problem = Problem(op, B=0)
    results = with_gradients(lambda inputs: problem.run(backend, inputs), problem.inputs)
    assert all(len(x) == 0 for x in results.values())
