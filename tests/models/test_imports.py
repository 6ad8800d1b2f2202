"""`from_transformers` gives the same function, or says why it cannot."""

import json
import os
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from lengthwise import LengthwiseForCausalLM, UserError
from lengthwise.models.saved import load_model
from tests import zoo
from tests.models.foreign import IMPORTED, stock

imported = LengthwiseForCausalLM.from_transformers


@pytest.fixture
def llama(tmp_path):
    stock("llama").save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", IMPORTED)
@torch.no_grad()
def test_logits_and_greedy_text_are_those_of_transformers(name, tmp_path):
    theirs, x = stock(name), zoo.tokens(2, 70)
    theirs.save_pretrained(tmp_path / "theirs", max_shard_size="20KB")
    ours = imported(tmp_path / "theirs")
    zoo.close(ours(x).logits, theirs(x).logits)
    options = {"max_new_tokens": 6, "do_sample": False, "attention_mask": torch.ones_like(x)}
    assert torch.equal(ours.generate(x, **options), theirs.generate(x, **options))
    ours.save_pretrained(tmp_path / "ours")
    zoo.close(load_model(str(tmp_path / "ours"))(x).logits, theirs(x).logits)


@torch.no_grad()
def test_a_model_in_memory_is_copied():
    theirs, x = stock("qwen3_5"), zoo.tokens(1, 9)
    before, ours = theirs(x).logits, imported(theirs)
    zoo.close(ours(x).logits, before)
    zoo.randomise(ours)
    assert torch.equal(theirs(x).logits, before)


@torch.no_grad()
def test_only_the_text_part_of_a_vision_model_is_taken(tmp_path):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = transformers.Qwen3_5Config(
        text_config=stock("qwen3_5").config.to_dict(),
        vision_config=vision | {"out_hidden_size": 32},
    )
    theirs = zoo.randomise(transformers.Qwen3_5ForConditionalGeneration(config)).eval()
    theirs.save_pretrained(tmp_path)
    x = zoo.tokens(1, 9)
    zoo.close(imported(tmp_path)(x).logits, theirs(x).logits)


@torch.no_grad()
def test_a_checkpoint_can_keep_its_dtype(tmp_path):
    theirs, x = stock("qwen3_5").bfloat16(), zoo.tokens(2, 9)
    theirs.save_pretrained(tmp_path)
    ours = imported(tmp_path, dtype="auto")
    assert (ours.dtype, imported(tmp_path).dtype) == (torch.bfloat16, torch.float32)
    exact = imported(tmp_path)(x).logits
    assert (ours(x).logits - exact).norm() < 2 * (theirs(x).logits - exact).norm()
    assert ours.generate(x, max_new_tokens=2, min_new_tokens=2).shape == (2, 11)


def test_the_weights_are_moved_and_not_copied():
    theirs = stock("llama")
    places = {p.data_ptr() for p in theirs.parameters()}
    assert {p.data_ptr() for p in LengthwiseForCausalLM.taking_over(theirs).parameters()} == places


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"mlp_bias": True}, "mlp_bias=True"),
        ({"is_causal": False}, "is_causal=False"),
        ({"model_type": "gpt2"}, "'gpt2' model"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        (
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 9.0}},
            "dynamic",
        ),
    ],
)
def test_an_option_that_would_change_the_result_is_refused(llama, change, message):
    file = llama / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(UserError, match=message):
        imported(llama)


def test_a_limit_on_mambas_step_is_refused():
    theirs = stock("mamba2")
    theirs.config.time_step_limit = (0.0, 0.1)
    with pytest.raises(UserError, match="time_step_limit"):
        imported(theirs)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("model.extra", torch.ones(1), "unknown key model.extra"),
        ("model.norm.weight", None, "lacks"),
    ],
)
def test_weights_that_do_not_fit_are_refused(llama, name, tensor, message):
    weights = {**load_file(llama / "model.safetensors"), name: tensor}
    kept = {key: x.clone() for key, x in weights.items() if x is not None}
    save_file(kept, llama / "model.safetensors")
    with pytest.raises(UserError, match=message):
        imported(llama)


@torch.no_grad()
def test_a_published_model():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    # The other tests keep the Hub switched off, and this process with them.
    online = {key: value for key, value in os.environ.items() if key != "HF_HUB_OFFLINE"}
    files = ["config.json", "generation_config.json", "tokenizer*", "model.safetensors"]
    code = f"import huggingface_hub as hub; hub.snapshot_download({name!r}, allow_patterns={files})"
    if subprocess.run([sys.executable, "-c", code], env=online).returncode:
        pytest.skip(f"{name} cannot be downloaded")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ours, tokenizer = imported(name), transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer("The three longest rivers of Europe are", return_tensors="pt")
    zoo.close(ours(**prompt).logits, theirs(**prompt).logits)
    texts = [m.generate(**prompt, max_new_tokens=12, do_sample=False) for m in (ours, theirs)]
    assert torch.equal(*texts)
