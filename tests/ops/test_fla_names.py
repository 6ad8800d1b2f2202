"""`ops.fla` takes FLA's calls. With --triton, it is compared with fla-core itself."""

import pytest
import torch
import torch.nn.functional as F

from lengthwise.ops import fla
from tests.ops import oracle
from tests.ops.problems import Problem, assert_near

IN_KERNEL = {"use_qk_l2norm_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
KINDS = {"gla": "gla_channel", "gated_delta_rule": "delta", "kda": "delta_channel"}
FORMS = ["chunk", "fused_recurrent"]


def call(module, form, kind, inputs, **options):
    inputs = dict(inputs)
    if (form, kind) == ("fused_recurrent", "gla"):
        inputs["gk"] = inputs.pop("g")
    state = inputs.pop("state")
    op = getattr(module, f"{form}_{kind}")
    return op(**inputs, initial_state=state, output_final_state=True, **options)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", KINDS)
def test_each_name_runs_its_rule(form, kind):
    problem = Problem(KINDS[kind], lengths=(5, 20))
    exact = {name: x.double() for name, x in problem.inputs.items()}
    if kind != "gla":
        problem.inputs["k"] = 3 * problem.inputs["k"]
        exact["q"] = F.normalize(exact["q"], dim=-1)
    options = {**problem.options, **({} if kind == "gla" else {"use_qk_l2norm_in_kernel": True})}
    found = call(fla, form, kind, problem.inputs, **options)
    for actual, expected in zip(found, oracle.recurrence(**exact, **problem.options), strict=True):
        assert_near(actual, expected)


@pytest.mark.triton
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", KINDS)
def test_the_keywords_mean_what_they_do_in_fla(form, kind):
    from lengthwise.ops.backends.triton.fla_adapter import load

    inputs, options = Problem(KINDS[kind], B=1, T=20, K=16, V=32).inputs, {"state_v_first": True}
    inputs["state"] = inputs["state"].mT.contiguous()
    if kind != "gla":
        gate = {"A_log": torch.randn(2) - 3, "dt_bias": torch.randn(32 if kind == "kda" else 2)}
        options |= {**IN_KERNEL, **gate, "use_gate_in_kernel": True, "allow_neg_eigval": True}
    with torch.no_grad():
        ours, theirs = (call(module, form, kind, inputs, **options) for module in (fla, load()))
    for actual, expected in zip(ours, theirs, strict=True):
        assert_near(actual, expected.double())


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("keyword", ["head_first", "reverse", "cp_context"])
def test_a_keyword_that_cannot_be_honoured_is_an_error(form, kind, keyword):
    with pytest.raises(TypeError, match=keyword):
        call(fla, form, kind, Problem(KINDS[kind]).inputs, **{keyword: True})


def test_a_decay_by_value_channel_is_an_error():
    inputs = Problem("gla_channel").inputs
    with pytest.raises(ValueError, match="gv"):
        call(fla, "fused_recurrent", "gla", inputs, gv=inputs["v"])
