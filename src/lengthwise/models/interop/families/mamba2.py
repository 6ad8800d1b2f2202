"""transformers' Mamba2."""

import math

from lengthwise.models.interop.families.family import Family
from lengthwise.models.layers import Entry


class Mamba2(Family):
    renames = {
        ".norm.": ".attn_norm.",
        ".mixer.attn_norm.": ".attn.norm.",
        ".mixer.": ".attn.",
        ".norm_f.": ".norm.",
        "backbone.": "model.",
    }
    norm_eps_name = "layer_norm_epsilon"

    def layers(self) -> list[Entry]:
        if tuple(limit := self.option("time_step_limit")) != (0, math.inf):
            raise self.refuse("time_step_limit", limit)
        same = ("num_heads", "head_dim", "expand", "state_size", "n_groups", "use_bias")
        entry = {
            "mixer": "mamba2",
            "mlp": False,
            **{name: self.option(name) for name in same},
            "conv_size": self.option("conv_kernel"),
            "conv_bias": self.option("use_conv_bias"),
        }
        return [entry] * self.option("num_hidden_layers")
