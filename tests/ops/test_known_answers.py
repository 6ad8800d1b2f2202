"""Small inputs with answers worked out on paper. Each is a fault that kernels tend to have."""

import math

import pytest
import torch

from lengthwise import ops
from tests.ops import oracle
from tests.ops.problems import Problem, assert_near


@pytest.fixture(params=["per head", "per channel"])
def scalar(request, backend):
    """GLA with K = V = 1 and q = k = 1. Returns the outputs, having checked the gradients."""

    def run(v, g, **options):
        v, g = (torch.tensor(x, dtype=torch.float32).view(1, -1, 1, 1) for x in (v, g))
        g = g[..., 0] if request.param == "per head" else g
        inputs = [x.requires_grad_() for x in (torch.ones_like(v), torch.ones_like(v), v, g)]
        o, _ = ops.gla(*inputs, scale=1, backend=backend, **options)
        assert all(d.isfinite().all() for d in torch.autograd.grad(o.sum(), inputs))
        return o.flatten().tolist()

    return run


def test_the_state_crosses_chunks(scalar):
    assert scalar([1] + [0] * 129, [0] * 130) == [1] * 130


@pytest.mark.parametrize(("g", "last"), [(-5, 1.0067837), (-100, 1)])
def test_strong_decay_does_not_overflow(scalar, g, last):
    assert scalar([1] * 64, [g] * 64)[-1] == pytest.approx(last, rel=1e-6)


@pytest.mark.parametrize("huge", [-1e6, -math.inf])
def test_a_huge_decay_leaves_the_next_one_exact(scalar, huge):
    assert scalar([1, 0], [huge, -0.01])[1] == pytest.approx(0.99005, rel=1e-6)


def test_a_pad_does_not_decay_the_state(scalar):
    mask = torch.tensor([[True, False, True]])
    assert scalar([1, 9, 1], [math.log(0.5)] * 3, mask=mask) == pytest.approx([1, 0, 1.5])


@pytest.mark.parametrize("huge", [-100, -1e6, -math.inf])
def test_the_delta_rule_survives_a_huge_decay(backend, huge):
    problem = Problem("delta")
    problem.inputs["g"][:, ::7] = huge
    inputs = {name: x.requires_grad_() for name, x in problem.inputs.items()}
    o, state = problem.run(backend, inputs)
    assert_near(o, problem.expect({name: x.double() for name, x in inputs.items()})[0])
    gradients = torch.autograd.grad(o.sum() + state.sum(), list(inputs.values()))
    assert all(d.isfinite().all() for d in gradients)


def test_the_delta_rule_is_stable_without_decay(backend):
    e1 = torch.tensor([1.0, 0]).expand(1, 130, 1, 2)
    v = torch.arange(130.0).view(1, 130, 1, 1)
    g, beta = torch.zeros(1, 130, 1), torch.ones(1, 130, 1)
    o, _ = ops.gated_delta_rule(e1, e1, v, g, beta, scale=1, backend=backend)
    torch.testing.assert_close(o, v)


@pytest.mark.long
def test_the_state_of_bf16_inputs_counts_past_256(backend):
    one = torch.ones(1, 1000, 1, 1, dtype=torch.bfloat16)
    _, state = ops.gla(one, one, one, 0 * one, output_final_state=True, backend=backend)
    stepped = torch.zeros(1, 1, 1, 1)
    for token in one.unbind(1):
        ops.gla_step(token, token, token, 0 * token, stepped, backend=backend)
    assert state.item() == stepped.item() == 1000


def test_a_pad_stays_out_of_the_statistics(backend):
    k = torch.tensor([[5.0, 5], [-3, 7], [1, 0], [0, 1]]).view(1, 4, 1, 2)
    q = torch.tensor([1.0, 0]).expand(1, 4, 1, 2)
    mask = torch.tensor([[False, False, True, True]])
    q_clean, _ = ops.ccq(q, k, torch.full((1, 4, 1), 0.5), mask=mask, backend=backend)
    assert q_clean[0, -1, 0].tolist() == pytest.approx([0.875, 0.125], abs=1e-5)


@pytest.mark.parametrize("centered", [True, False])
def test_ccq_never_lengthens_a_query(backend, centered):
    q, k, strength = Problem("ccq", T=200, initial=False).inputs.values()
    q_clean, _ = ops.ccq(q, k, strength, centered=centered, backend=backend)
    assert q_clean.norm(dim=-1).max() <= 1 + 1e-6
    assert q_clean.norm(dim=-1).min() < 0.9
    first_is_unchanged = torch.allclose(q_clean[:, 0], oracle.unit(q)[:, 0], atol=1e-6)
    assert first_is_unchanged == centered
