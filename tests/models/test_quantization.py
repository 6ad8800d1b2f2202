"""An int8 model computes what its rounded weights do, on every path."""

from copy import deepcopy

import pytest
import torch

from lengthwise import LengthwiseCache, UserError
from lengthwise.nn.fused import fused
from lengthwise.nn.quantized import Int8Linear
from tests import zoo

LAYERS = [
    {"mixer": "gated_deltanet", "num_heads": 2, "ccq": True, "mlp_bias": True},
    {"mixer": "attention", "num_heads": 2, "qkv_bias": True},
    {"mixer": "mamba2", "num_heads": 2, "state_size": 8},
]


def build(**config):
    return zoo.randomise(zoo.fresh_model(layers=LAYERS, hidden_size=40, **config)).eval()


def rounded(model, quantized):
    """The model in fp64, with the weights that the int8 one stands for."""
    model = deepcopy(model).double()
    for name, layer in quantized.named_modules():
        if isinstance(layer, Int8Linear):
            weight = layer.codes.double() * layer.scales.double()[:, None]
            model.get_submodule(name).weight = torch.nn.Parameter(weight)
    return model


@pytest.mark.parametrize("rows", [1, 5, 17])
@pytest.mark.parametrize("shape", [(53, 70), (16, 16)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2**-6)])
def test_a_layer_is_its_codes_times_their_scales(native, rows, shape, dtype, tolerance):
    layer = torch.nn.Linear(*shape, dtype=dtype)
    layer.weight.data[3] = 0
    int8, x = Int8Linear(layer), torch.randn(rows, shape[0], dtype=dtype)
    weight = int8.codes.double() * int8.scales.double()[:, None]
    assert ((weight - layer.weight).abs() <= 0.501 * int8.scales.double()[:, None]).all()
    wanted = x.double() @ weight.T + layer.bias.double()
    with torch.no_grad():
        assert (int8(x) - wanted).abs().max() <= tolerance * wanted.abs().max()


@torch.no_grad()
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(64, 17, 16), (300, 1100, 101), (70, 512, 49)]
)
def test_many_rows_are_rounded_to_16_bits_and_then_multiplied_exactly(
    native, rows, inputs, outputs
):
    int8, x = Int8Linear(torch.nn.Linear(inputs, outputs)), torch.randn(rows, inputs)
    int8.codes[0], x[0], x[1] = -128, 3.0, 0.0  # the largest sum, and nothing to scale
    x[2, 0] = 1e4
    slices = []
    for part in x.split(512, 1):
        step = (part.abs().amax(1, keepdim=True) / 32767).clamp(min=1e-37)
        slices.append((part * (1 / step)).round().double() * step)
    weight = int8.codes.double() * int8.scales.double()[:, None]
    wanted = torch.cat(slices, 1) @ weight.T + int8.bias
    assert ((int8(x) - wanted).abs().amax(1) <= 1e-5 * wanted.abs().amax(1)).all()

    x[3, -1], x[4, 0] = torch.nan, torch.inf
    finite = int8(x).isfinite()
    assert not finite[3:5].any()
    assert finite[:3].all()
    assert finite[5:].all()


@torch.no_grad()
@pytest.mark.parametrize("tied", [False, True])
def test_a_forward_pass_and_fused_decoding_give_the_rounded_models_logits(native, tied):
    model, tokens = build(tie_word_embeddings=tied), zoo.tokens(2, 24)
    int8 = deepcopy(model).quantize("int8")
    wanted = rounded(model, int8)(tokens).logits
    assert not torch.allclose(wanted, model(tokens).logits.double(), atol=1e-4)
    zoo.close(int8(tokens).logits.double(), wanted)

    first = int8.blocks()[0]
    assert fused(first.attn) is not first.attn
    assert fused(first.mlp) is not first.mlp
    cache = LengthwiseCache()
    int8.read(tokens[:, :20], cache)
    steps = [int8(tokens[:, t : t + 1], cache=cache).logits for t in range(20, 24)]
    zoo.close(torch.cat(steps, 1).double(), wanted[:, 20:])
    assert torch.equal(int8.model.embeddings.weight, model.model.embeddings.weight)


@torch.no_grad()
def test_what_an_int8_model_cannot_do_is_refused(tmp_path):
    model, cache = build(), LengthwiseCache()
    model.read(zoo.tokens(1, 4), cache)
    with pytest.raises(UserError, match="can be 'int8'"):
        model.quantize("int4")
    model.quantize("int8")
    with pytest.raises(ValueError, match="other weights"):
        model(zoo.tokens(1, 1), cache=cache)
    with pytest.raises(UserError, match="int8 already"):
        model.quantize("int8")
    with pytest.raises(UserError, match="cannot be saved"):
        model.save_pretrained(tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_a_refused_model_stays_as_it_was():
    model = build()
    model.blocks()[-1].mlp.up_proj.weight.data[0, 0] = torch.inf
    with pytest.raises(UserError, match="not finite"):
        model.quantize("int8")
    assert not any(isinstance(module, Int8Linear) for module in model.modules())
