"""Saves random models with FLA itself, and the logits of FLA's own kernels in Triton's interpreter.

It runs as a script, because importing FLA changes transformers' Auto classes.
"""

import os
import sys
from pathlib import Path

os.environ["TRITON_INTERPRET"] = "1"

import torch
from fla import models
from safetensors.torch import save_file

from lengthwise.ops.backends.triton.interpreter import prepare_fla
from tests.zoo import randomise

prepare_fla()

SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_heads": 2}
CONFIGS = {
    "gla": models.GLAConfig(expand_k=1, expand_v=2, **SIZES),
    "gla-conv-unfused": models.GLAConfig(
        expand_k=1, use_short_conv=True, fuse_norm=False, tie_word_embeddings=True, **SIZES
    ),
    "delta": models.GatedDeltaNetConfig(head_dim=16, intermediate_size=48, **SIZES),
    "delta-grouped": models.GatedDeltaNetConfig(
        head_dim=16,
        num_v_heads=4,
        allow_neg_eigval=True,
        use_gate=False,
        use_short_conv=False,
        **SIZES,
    ),
}

torch.manual_seed(0)
for name, config in CONFIGS.items():
    kind = models.GLAForCausalLM if name.startswith("gla") else models.GatedDeltaNetForCausalLM
    model, folder = randomise(kind(config)).eval(), Path(sys.argv[1], name)
    model.save_pretrained(folder, max_shard_size="100KB" if name == "gla" else "1GB")
    tokens = torch.randint(50, (1, 70))  # Beyond 64 tokens FLA uses its chunked kernels.
    with torch.no_grad():
        logits = model(tokens, use_cache=False).logits
    save_file({"tokens": tokens, "logits": logits}, folder.with_suffix(".safetensors"))
