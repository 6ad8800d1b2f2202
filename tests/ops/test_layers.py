"""The layers' small kernels, against their formulas in fp64."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from lengthwise.bench.timing import using_threads
from lengthwise.nn.convolution import ShortConvolution
from lengthwise.nn.mixer import Call
from lengthwise.ops import layers
from lengthwise.ops.backends.native import copying_ops, lstm_ops, matmul_ops
from lengthwise.ops.packing import count_sequences, keep
from tests.ops.problems import assert_near, with_gradients

TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2**-7}
every_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
every_shape = pytest.mark.parametrize(
    "shape", [(3, 2), (2, 5, 7), (0, 16), (700, 64), (9, 1000)], ids=str
)


def assert_matches(ours, formula, inputs, dtype):
    inputs = {name: x.to(dtype) for name, x in inputs.items()}
    actual = with_gradients(ours, inputs)
    expected = with_gradients(formula, {name: x.double() for name, x in inputs.items()})
    for name in expected:
        assert actual[name].dtype == dtype
        assert_near(actual[name], expected[name], TOLERANCES[dtype], name)


@every_dtype
@every_shape
@pytest.mark.parametrize("names", [["x"], ["x", "weight"], ["x", "weight", "gate"]], ids=str)
def test_rms_norm(native, dtype, shape, names):
    def formula(t):
        y = t["x"] / (t["x"].square().mean(-1, keepdim=True) + 0.1).sqrt() * t.get("weight", 1)
        return [y * F.silu(t["gate"]) if "gate" in t else y]

    inputs = {name: torch.randn(shape[-1:] if name == "weight" else shape) for name in names}
    assert_matches(
        lambda t: [layers.rms_norm(t["x"], t.get("weight"), t.get("gate"), 0.1, native)],
        formula,
        inputs,
        dtype,
    )


@every_dtype
@every_shape
def test_unit_vectors_and_swiglu(native, dtype, shape):
    wide = 5 * torch.randn(*shape, 2)
    inputs = {"x": wide[..., 0], "gate": wide[..., 1], "up": torch.randn(shape)}
    assert_matches(
        lambda t: [layers.unit(t["x"], native), layers.swiglu(t["gate"], t["up"], native)],
        lambda t: [F.normalize(t["x"], dim=-1), F.silu(t["gate"]) * t["up"]],
        inputs,
        dtype,
    )


@every_dtype
@pytest.mark.parametrize(("size", "half", "rows"), [(48, 24, 1), (11, 3, 2), (2, 1, 2)])
def test_rotation_is_a_complex_product(native, dtype, size, half, rows):
    angles = 9 * torch.randn(rows, 300, half)

    def formula(t):
        first, second, rest = t["x"].split([half, half, size - 2 * half], -1)
        turned = torch.complex(first, second) * (1j * angles.double()).exp()[:, :, None]
        return [torch.cat([turned.real, turned.imag, rest], -1)]

    assert_matches(
        lambda t: [layers.rotate(t["x"], angles.cos(), angles.sin(), native)],
        formula,
        {"x": torch.randn(2, 3, 300, size).transpose(1, 2)},
        dtype,
    )


def test_extreme_gates_stay_finite(native):
    gate = torch.tensor([[-1e30, -200, 0, 200, 1e30]], requires_grad=True)
    y = layers.swiglu(gate, torch.ones(1, 5), native)
    torch.testing.assert_close(y, F.silu(gate), atol=1e-6, rtol=1e-6)
    slopes = torch.tensor([[0, 0, 0.5, 1, 1]])
    torch.testing.assert_close(torch.autograd.grad(y.sum(), gate)[0], slopes)


@every_dtype
@pytest.mark.parametrize("size", [2, 37, 4096, 70001])
def test_cross_entropy(backend, dtype, size):
    logits = (1000 + 8 * torch.randn(11, size)).to(dtype)
    logits[0, 1] = -torch.inf
    targets, shares = torch.randint(size, (11,)).index_fill(0, torch.tensor(0), 0), torch.rand(11)
    exact = logits.double().requires_grad_()
    nats = F.cross_entropy(exact, targets, reduction="none")
    before = logits.clone()
    assert_near(layers.cross_entropy(logits, targets, shares, False, backend), nats, 1e-5)
    assert torch.equal(logits, before)
    layers.cross_entropy(logits, targets, shares, True, backend)
    assert_near(logits, torch.autograd.grad(nats @ shares.double(), exact)[0], TOLERANCES[dtype])


@pytest.mark.parametrize("label", [-1, 5])
def test_a_label_outside_the_vocabulary_is_refused(native, label):
    with pytest.raises(ValueError, match="outside the vocabulary"):
        layers.cross_entropy(torch.zeros(1, 5), torch.tensor([label]), torch.ones(1), True, native)


@every_dtype
@pytest.mark.parametrize(
    ("channels", "width", "length", "offsets", "masked"),
    [
        (5, 1, 7, None, False),
        (16, 4, 2, None, False),
        (300, 4, 150, None, True),
        (33, 7, 40, [0, 3, 3, 4, 40], True),
    ],
)
def test_convolution(native, dtype, channels, width, length, offsets, masked):
    layer, batch = ShortConvolution(channels, width, bias=True), 1 if offsets else 3
    x = torch.randn(batch, length, channels)
    mask = torch.rand(batch, length) < 0.7 if masked else None
    cu_seqlens = offsets and torch.tensor(offsets, dtype=torch.int32)
    call = Call(mask, cu_seqlens, count_sequences(x, cu_seqlens), False)
    inputs = {"x": x, "history": torch.randn(call.sequences, width - 1, channels)}
    inputs |= {"weight": layer.weight, "bias": torch.randn(channels)}

    def run(t):  # In fp64 the layer takes torch's convolution.
        parameters = {name: t[name] for name in ("weight", "bias")}
        y, history = torch.func.functional_call(layer, parameters, (t["x"], t["history"], call))
        return keep(y, mask), history

    assert_matches(run, run, inputs, dtype)


@every_dtype
@pytest.mark.parametrize("rows", [0, 1, 2, 7, 16])
@pytest.mark.parametrize(("inputs", "outputs"), [(3, 1), (64, 50), (101, 200)])
@torch.no_grad()
def test_linear_on_one_token(native, dtype, rows, inputs, outputs, monkeypatch):
    shapes = (rows, 1, inputs), (outputs, inputs), (outputs,)
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in shapes)
    expected = F.linear(x.double(), weight.double(), bias.double())
    monkeypatch.delattr(F, "linear")
    assert_near(layers.linear(x, weight, bias, native), expected, TOLERANCES[dtype])


@pytest.fixture
def own_product(monkeypatch):
    monkeypatch.setattr(matmul_ops, "blas_is_slow", lambda: True)
    monkeypatch.setattr(matmul_ops, "SMALLEST", 0)


@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize(
    "sizes", [(32, 32, 32), (33, 47, 35), (800, 64, 272), (97, 530, 257), (1539, 40, 33)], ids=str
)
def test_linear_on_many_rows(native, own_product, sizes, threads):
    rows, width, outputs = sizes
    inputs = {"x": torch.randn(1, rows, width, 2)[..., 0], "weight": torch.randn(outputs, width)}
    inputs["bias"] = torch.randn(outputs)

    def ours(t):
        y = layers.linear(*t.values(), native)
        assert y.grad_fn.name() == "LinearBackward"
        return [y]

    a, b, total = torch.randn(width, rows).T, inputs["weight"].T, torch.ones(rows, outputs)
    with using_threads(threads):
        assert_matches(ours, lambda t: [F.linear(*t.values())], inputs, torch.float32)
        layers.add_product(total, a, b, native)
    assert_near(total, 1 + a.double() @ b.double(), 1e-5)


def test_a_nan_stays_in_its_row_and_column(native, own_product):
    x, weight = torch.randn(200, 300), torch.randn(300, 300)
    x[90, 150] = weight[60, 150] = torch.nan
    assert torch.equal(layers.linear(x, weight, None, native).isnan(), (x @ weight.T).isnan())


def test_linear_layers_have_second_derivatives(own_product):
    def second(backend):
        x, weight = (torch.eye(40).cumsum(axis).requires_grad_() for axis in (0, 1))
        loss = layers.linear(x, weight, None, backend).square().mean()
        (dx,) = torch.autograd.grad(loss, x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), weight)

    torch.testing.assert_close(second("native"), second("torch"))


def test_weight_gradients_do_not_depend_on_the_threads(native, own_product):
    def run(t):
        normed = layers.rms_norm(t["x"], t["gain"], None, 0.1, native)
        return [layers.linear(normed, t["weight"], None, native)]

    inputs = {"x": torch.randn(3000, 64), "gain": torch.randn(64), "weight": torch.randn(70, 64)}
    results = []
    for count in (1, 3):
        with using_threads(count):
            results.append(with_gradients(run, inputs))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_tracers_and_transforms_see_the_formulas():
    def f(x):
        return layers.swiglu(x, x, None)

    x, other = torch.randn(2, 3, 4)
    expected = F.silu(other) * other
    with torch.no_grad():
        torch.testing.assert_close(make_fx(f)(x)(other), expected)
        torch.testing.assert_close(torch.vmap(f)(other), expected)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(f(forward_ad.make_dual(x, other))).tangent
    torch.testing.assert_close(tangent, torch.func.jvp(f, (x,), (other,))[1])


def test_second_derivatives_need_the_torch_backend():
    def second(backend):
        x = torch.ones(1, 4, requires_grad=True)
        loss = layers.swiglu(x, x, backend).square().sum()
        torch.autograd.grad(loss, x, create_graph=True)[0].sum().backward()
        return x.grad

    assert second("torch").gt(0).all()
    with pytest.raises(RuntimeError, match="twice"):
        second("native")


@pytest.mark.parametrize("shape", [(12, 1, 5), (33, 9, 48), (16, 40, 21)], ids=str)
@pytest.mark.parametrize("gain", [1e-3, 1, 30])
def test_the_lstm_is_torchs(native, shape, gain):
    batch, length, size = shape

    def formula(t):
        weights = [t["input_weight"], t["weight"], t["bias"], 0 * t["bias"]]
        start = [t["hidden"][None], t["cell"][None]]
        y, _, cell = torch.lstm(t["x"], start, weights, True, 1, 0.0, True, False, True)
        return [y, cell[0]]

    inputs = {
        "x": gain * torch.randn(batch, length, size + 1),
        "hidden": min(gain, 1) * torch.randn(batch, size),
        "cell": gain * torch.randn(size, batch).T,
        "input_weight": torch.randn(4 * size, size + 1) / size,
        "weight": torch.randn(4 * size, size) / size,
        "bias": min(gain, 1) * torch.randn(4 * size),
    }
    assert_matches(lambda t: lstm_ops.LSTM.call(*t.values()), formula, inputs, torch.float32)


@pytest.mark.parametrize(
    ("taps", "size", "length"), [(1, 1, 3), (5, 5, 1), (12, 64, 70), (4, 23, 9)]
)
def test_the_suffix_match_sums_rolled_rows(native, taps, size, length):
    def formula(t):
        rolled = (t["x"].roll((d, -d), (1, 3)) * gain for d, gain in enumerate(t["gain"]))
        return [sum(rolled)[:, taps - 1 :]]

    inputs = {"x": torch.randn(2, taps - 1 + length, 3, size), "gain": torch.randn(taps, 3, size)}
    for backend in (native, "torch"):
        ours = partial(layers.suffix_match, backend=backend)
        assert_matches(lambda t, ours=ours: [ours(**t)], formula, inputs, torch.float32)


@pytest.mark.parametrize(
    ("queries", "keys", "size", "window"),
    [(1, 1, 3, 9), (70, 70, 32, 1000), (37, 150, 20, 1000), (100, 130, 8, 21), (40, 40, 8, 1)],
)
def test_the_copy_head_s_share_of_each_target(native, queries, keys, size, window):
    ids, targets = torch.randint(4, (2, keys)), torch.randint(5, (2, queries))
    ages = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)

    def formula(t):
        scores = torch.einsum("bthk,bshk->bths", t["q"], t["k"])
        scores = scores.masked_fill(((ages < 0) | (ages >= window))[:, None], -torch.inf)
        matches = ids[:, None, None] == targets[..., None, None]
        return [scores.logsumexp(-1), (scores.softmax(-1) * matches).sum(-1)]

    assert_matches(
        lambda t: copying_ops.TargetShare.call(t["q"], t["k"], ids, targets, window),
        formula,
        {"q": torch.randn(2, queries, 3, size), "k": torch.randn(2, keys, 3, size)},
        torch.float32,
    )
