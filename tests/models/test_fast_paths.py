"""A fast path is invisible: it gives what the plain path gives, steps aside, or raises."""

import pytest
import torch
from torch.autograd import forward_ad

from lengthwise import LengthwiseCache, UserError, ops
from lengthwise.models import causal_lm, fast_paths
from lengthwise.models.loss import summed_loss
from lengthwise.ops import layers
from lengthwise.ops.backends.native import matmul_ops
from lengthwise.ops.packing import Layout
from tests import zoo


def heads(x):
    return x.view(1, 32, 2, 16)


def rule(op, *gates):
    return lambda a, b, c, backend: op(
        heads(a), heads(b) / 8, heads(c), *(gate(a) for gate in gates), backend=backend
    )[0]


def step(op, *gates):
    def run(a, b, c, backend):
        tokens = (x[:, 0] for x in (heads(a), heads(b) / 8, heads(c), *(gate(a) for gate in gates)))
        return op(
            *tokens, torch.ones(1, 2, 16, 16, dtype=a.dtype) + 0 * b[0, 0].detach(), backend=backend
        )

    return run


def by_head(x):
    return heads(x)[..., 0].sigmoid()


def loss(a, b, c, backend):
    targets, copied = torch.arange(32), c[0]
    if a.dtype == torch.float64:
        return -torch.logaddexp((a @ b.T).log_softmax(1).diagonal(), copied).sum()
    return summed_loss(a, b, targets, torch.ones(32), backend, copied)


def decay(x):
    return -0.02 * by_head(x)


# Each takes three matrices of 32 × 32. In fp64, no kernel applies.
OPS = {
    "gla": rule(ops.gla, lambda x: -0.02 * heads(x).sigmoid()),
    "delta": rule(ops.gated_delta_rule, decay, by_head),
    "gla step": step(ops.gla_step, decay),
    "delta step": step(ops.gated_delta_rule_step, decay, by_head),
    "ccq": lambda a, b, c, backend: ops.ccq(heads(a), heads(b) + 1, by_head(c), backend=backend)[0],
    "norm": lambda a, b, c, backend: layers.rms_norm(a, b[0], c, 0.1, backend),
    "unit": lambda a, b, c, backend: layers.unit(a * b + c, backend),
    "swiglu": lambda a, b, c, backend: layers.swiglu(a, b * c, backend),
    "convolution": lambda a, b, c, backend: layers.short_convolution(
        a[None], None, b[:, None, :4], c[0], Layout(None, None), backend
    )[0],
    "linear": lambda a, b, c, backend: layers.linear(a, b, c[0], backend),
    "loss": loss,
}


def dual(f, xs):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(*(forward_ad.make_dual(x, x.flip(0)) for x in xs))).tangent


def penalty(f, xs, of):
    """A gradient penalty beside a plain term, so that a dropped one would go unnoticed."""
    xs = [x.requires_grad_() for x in xs]
    y = f(*xs).sum()
    (gradient,) = torch.autograd.grad(y, xs[0], create_graph=True)
    return torch.autograd.grad(y + gradient.square().sum(), xs[of])[0]


USES = {
    "jvp": lambda f, xs: torch.func.jvp(f, tuple(xs), tuple(x.flip(0) for x in xs))[1],
    "dual": dual,
    "grad": lambda f, xs: torch.func.grad(lambda *xs: f(*xs).sin().sum())(*xs),
    "vmap": lambda f, xs: torch.vmap(f)(*(torch.stack([x, x.flip(0)]) for x in xs)),
    "penalty on the first": lambda f, xs: penalty(f, xs, 0),
    "penalty on the last": lambda f, xs: penalty(f, xs, 2),
}


def expected_refusal(op, use, backend):
    """The message with which an op refuses this use, or None if it must give the right answer."""
    is_step = op.endswith("step")
    if use.startswith("penalty"):
        if is_step:
            return "A one-token step is not differentiable"
        if backend != "torch" and op not in ("linear", "loss"):
            return "cannot differentiate twice: use backend='torch'"
    elif backend == "native" and (is_step or op in ("gla", "delta", "ccq")):
        return "supports neither torch.func nor forward-mode derivatives: use backend='torch'"
    elif is_step and use == "grad":
        return "autograd.Function with functorch transforms"
    return None


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("named", [None, "torch", "native"])
def test_an_op_under_every_kind_of_derivative(op, use, named, monkeypatch):
    monkeypatch.setattr(matmul_ops, "blas_is_slow", lambda: True)
    monkeypatch.setattr(matmul_ops, "SMALLEST", 0)
    xs = torch.randn(3, 32, 32)

    def outcome(dtype, backend):
        return USES[use](lambda *xs: OPS[op](*xs, backend), [x.to(dtype).clone() for x in xs])

    if refusal := expected_refusal(op, use, named):
        with pytest.raises(RuntimeError, match=refusal):
            outcome(torch.float32, named)
    else:
        got, wanted = outcome(torch.float32, named), outcome(torch.float64, "reference")
        assert (got - wanted).norm() < 1e-4 * wanted.norm()


class Adapter(torch.nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base

    def forward(self, *args, **named):
        return halved(self.base(*args, **named))


def halved(y):
    return (y[0] / 2, *y[1:]) if isinstance(y, tuple) else y / 2


def subclass(parent, name):
    kind = type(module := getattr(parent, name))
    module.__class__ = type(
        "Own", (kind,), {"forward": lambda *a, **k: halved(kind.forward(*a, **k))}
    )


def replace_forward(parent, name):
    forward = (module := getattr(parent, name)).forward
    module.forward = lambda *a, **k: halved(forward(*a, **k))


CHANGES = {
    "hook": lambda parent, name: getattr(parent, name).register_forward_hook(
        lambda m, a, y: halved(y)
    ),
    "subclass": subclass,
    "method": replace_forward,
    "adapter": lambda parent, name: setattr(parent, name, Adapter(getattr(parent, name))),
}
PARTS = ["lm_head", "model.layers.0", "model.layers.0.mlp", "model.layers.0.mlp.up_proj"]
PARTS += [f"model.layers.0.attn.{name}" for name in ("k_proj", "v_conv1d", "o_norm", "ccq.gate")]
PARTS += ["model.layers.1.attn.v_proj", "model.layers.1.attn_norm"]


@torch.no_grad()
def decoded(model, x):
    cache = LengthwiseCache()
    return torch.cat([model(part, cache=cache).logits for part in x.split([9, 1, 1, 1], 1)], 1)[
        :, -1
    ]


@torch.no_grad()
def prompted(model, x):
    return model(x, cache=LengthwiseCache(), logits_to_keep=1).logits[:, -1]


def generated(model, x):
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(x, **options)
    return output.sequences[:, :-1], output.logits[-1]


def blocked(model, x):
    return model(x, labels=x, output_logits=False).loss


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("change", CHANGES)
def test_the_user_s_code_runs_on_every_path(part, change, monkeypatch):
    monkeypatch.setattr(causal_lm, "WORTH_SKIPPING", 4)
    model, x = zoo.model("copying"), zoo.tokens(2, 12)
    before = model(x).logits
    CHANGES[change](model.get_submodule(part.rpartition(".")[0]), part.rpartition(".")[2])
    plain = model(x, labels=x)
    assert not torch.allclose(plain.logits, before, atol=1e-4)
    zoo.close(decoded(model, x), plain.logits[:, -1])
    zoo.close(prompted(model, x), plain.logits[:, -1])
    zoo.close(blocked(model, x), plain.loss)
    ids, logits = generated(model, x)
    zoo.close(logits, model(ids).logits[:, -1])


@pytest.mark.parametrize("part", ["0.attn", "1.attn", "1.mlp", "1.mlp_norm"])
def test_a_method_that_is_replaced_on_its_class_runs(part, monkeypatch):
    model, x = zoo.model([zoo.DELTA, {"mixer": "attention", "num_heads": 2}]), zoo.tokens(2, 12)
    before = model(x).logits
    kind = type(model.get_submodule(f"model.layers.{part}"))
    name = "mix" if part.endswith("attn") else "forward"
    method = getattr(kind, name)
    monkeypatch.setattr(kind, name, lambda *args: halved(method(*args)))
    with torch.no_grad():
        plain = model(x, labels=x)
    assert not torch.allclose(plain.logits, before, atol=1e-4)
    zoo.close(decoded(model, x), plain.logits[:, -1])
    zoo.close(blocked(model, x), plain.loss)


def test_decoding_is_fused_and_generate_checks_each_layer_once(native, monkeypatch):
    model, x = zoo.model("gated-deltanet-ccq"), zoo.tokens(2, 12)
    checked, projected, fused, linear = [], [], fast_paths.fused, layers.linear
    monkeypatch.setattr(fast_paths, "fused", lambda m: checked.append(m) or fused(m))
    monkeypatch.setattr(
        layers, "linear", lambda x, w, *a: projected.append((x, w)) or linear(x, w, *a)
    )
    generated(model, x)
    assert checked == [part for block in model.blocks() for part in (block.attn, block.mlp)]
    decoded(model, x)
    assert {weight for x, weight in projected if x.shape[1] == 1} == {model.lm_head.weight}


@torch.no_grad()
def test_a_hook_that_is_added_between_two_tokens_runs():
    model, x = zoo.model("gated-deltanet"), zoo.tokens(1, 5)
    cache, calls = LengthwiseCache(), []
    for part in x[:, :4].split([3, 1], 1):
        model(part, cache=cache)
    model.blocks()[0].attn.k_proj.register_forward_hook(lambda *args: calls.append(args))
    model(x[:, 4:], cache=cache)
    assert len(calls) == 1


@pytest.mark.parametrize("tied", [False, True])
def test_a_hessian_vector_product_of_the_blocked_loss(tied):
    model, x, results = zoo.model("gla-ccq", tie_word_embeddings=tied), zoo.tokens(2, 9), []
    model.set_backend("torch")
    parameters = list(model.parameters())
    vectors = [torch.randn_like(p) for p in parameters]
    for output_logits in (True, False):
        loss = model(x, labels=x, output_logits=output_logits).loss
        gradients = torch.autograd.grad(loss, parameters, create_graph=True)
        results.append(torch.autograd.grad(gradients, parameters, vectors))
    zoo.close(*results, 1e-3)


def test_a_cache_that_was_interrupted_refuses_further_use():
    def interrupt(*args):
        raise KeyboardInterrupt

    model, x, cache = zoo.model([{**zoo.DELTA, "repeat": 3}]), zoo.tokens(1, 6), LengthwiseCache()
    with torch.no_grad():
        model(x[:, :5], cache=cache)
        with pytest.raises(ValueError, match="contains 1 sequences, but x has 2"):
            model(zoo.tokens(2, 1), cache=cache)  # A refused call spoils nothing.
        kept = cache.copy()
        with (
            model.blocks()[2].register_forward_pre_hook(interrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            model(x[:, 5:], cache=cache)
        for spoilt in (cache, cache.copy()):
            with pytest.raises(ValueError, match="interrupted"):
                model(x[:, 5:], cache=spoilt)
        zoo.close(model(x[:, 5:], cache=kept).logits, model(x).logits[:, 5:])


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing")
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_through_a_cache(reentrant):
    model, x = zoo.model("attention-last").train(), zoo.tokens(1, 9)

    def gradients(sizes):
        model.zero_grad()
        cache = LengthwiseCache()
        sum(model(part, cache=cache).logits.square().sum() for part in x.split(sizes, 1)).backward()
        return [p.grad for p in model.parameters()]

    wanted = gradients([9])
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": reentrant})
    zoo.close(gradients([9]), wanted, 1e-3)
    if reentrant:
        with pytest.raises(ValueError, match="use_reentrant=False"):
            gradients([5, 1, 3])
    else:
        zoo.close(gradients([5, 1, 3]), wanted, 1e-3)


def test_zero_init_in_parallel_adds_its_input_and_in_series_nothing():
    attention, x = {**zoo.ATTENTION, "zero_init": True}, torch.randn(1, 5, zoo.WIDTH)
    for layer, added in (({"parallel": [[zoo.LSTM], [attention]]}, x), (attention, 0)):
        model = zoo.fresh_model([layer])
        on = model.model.layers[0](x, None, None, None)[0]
        model.set_attention(False)
        zoo.close(on, model.model.layers[0](x, None, None, None)[0] + added)


def test_bad_values_fail_and_good_ones_pass():
    with pytest.raises(UserError, match="strength takes a number"):
        zoo.fresh_model([{"mixer": "gla", "ccq": {"strength": True}}])
    with pytest.raises(ValueError, match="strength"):
        zoo.model("gla").add_ccq(strength=True)
    model, x = zoo.model("attention"), zoo.tokens(2, 9)
    with pytest.raises(ValueError, match="backend must be"):
        model.set_backend("nativ")
    for output_logits in (True, False):
        zoo.close(
            model(x.int(), labels=x.int(), output_logits=output_logits).loss,
            model(x, labels=x).loss,
        )
