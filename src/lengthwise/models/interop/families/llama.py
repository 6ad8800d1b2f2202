"""Llama, and the models that differ from it only in options: Mistral, Qwen2 and Qwen3."""

from lengthwise.models.interop.families.family import Family
from lengthwise.models.layers import Entry

BUILT_IN: dict[str, Entry] = {"qwen2": {"qkv_bias": True}, "qwen3": {"qk_norm": "head"}}


class Llama(Family):
    def layers(self) -> list[Entry]:
        kind = self.config.model_type
        full = {**self.attention(), **BUILT_IN.get(kind, {})}
        window = self.option("sliding_window")
        narrow = full if window is None else {**full, "window": window}
        if kind in ("llama", "mistral"):  # Neither reads layer_types, and Llama has no window.
            return [narrow if kind == "mistral" else full] * self.option("num_hidden_layers")
        kinds = self.layer_types("full_attention", "sliding_attention")
        return [full if kind == "full_attention" else narrow for kind in kinds]
