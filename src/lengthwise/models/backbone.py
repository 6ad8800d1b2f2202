"""Embeddings and layers: everything of the model but its output head."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPast

from lengthwise.errors import UserError
from lengthwise.models import inputs
from lengthwise.models.blocks import Block, build_stack, is_loaded
from lengthwise.models.cache import LengthwiseCache
from lengthwise.models.config import LengthwiseConfig
from lengthwise.models.layers import blocks
from lengthwise.models.mixers import keywords
from lengthwise.nn import CCQ
from lengthwise.nn.basics import Embedding, RMSNorm
from lengthwise.nn.ccq import CCQOptions
from lengthwise.nn.linear_mixer import LinearMixer
from lengthwise.ops.backends.dispatch import BackendName, HasBackend, check_name


class LengthwisePreTrainedModel(PreTrainedModel):
    config_class = LengthwiseConfig
    config: LengthwiseConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = ["Block", "Parallel"]
    _supports_sdpa = True

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        """Each module's own initialisation, for the parameters that no checkpoint has filled."""
        own = list(module.parameters(recurse=False))
        loaded = [p for p in own if is_loaded(p)]
        if len(loaded) < len(own) and not getattr(module, "keeps_its_start", False):
            values = [p.clone() for p in loaded]
            module.reset_parameters()  # type: ignore[operator]
            for parameter, value in zip(loaded, values, strict=True):
                parameter.copy_(value)

    def initialize_weights(self) -> None:
        super().initialize_weights()  # type: ignore[no-untyped-call]
        for block in self.blocks():
            block.finish_start()

    def blocks(self) -> list[Block]:
        """Every block, in the order of the config's layers."""
        return [module for module in self.modules() if isinstance(module, Block)]

    def set_ccq(self, enabled: bool) -> None:
        """Switch CCQ's correction on or off in every layer. A saved model remembers it."""
        layers = [module for module in self.modules() if isinstance(module, CCQ)]
        if not layers:
            raise UserError("This model has no CCQ to switch. `add_ccq` adds it.")
        self.config.ccq_enabled = enabled
        for layer in layers:
            layer.enabled = enabled

    def add_ccq(
        self,
        *,
        centered: bool = True,
        strength: Literal["learned"] | float = "learned",
        initial_strength: float = 0.01,
    ) -> None:
        """Give CCQ to each linear-attention layer that lacks it, keeping all trained weights.

        Gated DeltaNet then differs only by the correction. GLA and Mamba2 also begin to normalise
        their queries, so they need fine-tuning.
        """
        options = CCQOptions(
            centered=centered, strength=strength, initial_strength=initial_strength
        )
        layers = deepcopy(self.config.layers)
        mixers = (block.attn for block in self.blocks())
        bare = [
            (entry, mixer)
            for entry, mixer in zip(blocks(layers), mixers, strict=True)
            if isinstance(mixer, LinearMixer) and mixer.ccq is None
        ]
        if not bare:
            raise UserError("This model has no linear-attention layer without CCQ.")
        for _, mixer in bare:
            if "ccq" not in keywords(type(mixer)):
                raise UserError(
                    f"{type(mixer).__name__} needs the keyword ccq in order to take CCQ."
                )
        for entry, mixer in bare:
            ccq = CCQ(mixer.num_heads, mixer.key_size, **options)
            ccq.backend, entry["ccq"] = mixer.backend, dict(options)
            mixer.ccq = ccq.to(next(mixer.parameters())).train(self.training)
        self.config.layers = layers
        self.set_ccq(True)

    def set_attention(self, enabled: bool) -> None:
        """Skip every attention block, with its MLP and norms, or bring them all back.

        A skipped block costs nothing and gets no gradient. A saved model remembers the switch.
        """
        layers = [block for block in self.blocks() if block.attn.is_attention]
        if not layers and not enabled:
            raise UserError("This model has no attention layer to switch off.")
        self.config.attention_enabled = enabled
        for layer in layers:
            layer.absent = not enabled

    def set_backend(self, backend: BackendName | None) -> None:
        """Run every op on this backend; None picks the fastest. It is not saved."""
        check_name(backend)
        for module in self.modules():
            if isinstance(module, HasBackend):
                module.backend = backend


class LengthwiseModel(LengthwisePreTrainedModel):
    """The model without its output head. Its arguments are those of `LengthwiseForCausalLM`."""

    _input_embed_layer = "embeddings"
    _gradient_checkpointing_func: Callable[..., Any]

    def __init__(self, config: LengthwiseConfig) -> None:
        super().__init__(config)
        self.embeddings = Embedding(config.vocab_size, config.hidden_size)
        self.embeddings.init_std = config.embedding_std
        self.layers = build_stack(config.layers, config)
        self.norm = RMSNorm(config.hidden_size, config.norm_eps)
        self.gradient_checkpointing = False
        for module in self.modules():
            if isinstance(module, CCQ):
                module.enabled = config.ccq_enabled
        self.post_init()  # type: ignore[no-untyped-call]

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        *,
        cu_seqlens: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        cache: LengthwiseCache | None = None,
        past_key_values: LengthwiseCache | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> Any:
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Pass exactly one of input_ids and inputs_embeds")
        x = self.embeddings(input_ids) if inputs_embeds is None else inputs_embeds
        cache = inputs.given_cache(cache, past_key_values)
        if cache is None and (self.config.use_cache if use_cache is None else use_cache):
            cache = LengthwiseCache()
        mask = inputs.token_mask(attention_mask, x, 0 if cache is None else cache.length)
        if cu_seqlens is None:
            cu_seqlens = inputs.packed_offsets(position_ids, x, mask)
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states

        before = cache.states if cache is not None and cache.states else [None] * len(self.layers)
        if len(before) != len(self.layers):
            raise ValueError("cache belongs to a model with a different number of layers")
        if cache is not None and cache.states and cache.attention != self.config.attention_enabled:
            raise ValueError("Attention was switched after this cache was filled: start afresh")
        after, hidden = [], []
        for layer, state in zip(self.layers, before, strict=True):
            if output_hidden_states:
                hidden.append(x)
            if self.gradient_checkpointing and self.training and torch.is_grad_enabled():
                x, state = self._gradient_checkpointing_func(layer, x, state, mask, cu_seqlens)
            else:
                x, state = layer(x, state, mask, cu_seqlens)
            if cache is not None:
                after.append(state)
        if cache is not None:
            cache.states, cache.length = after, cache.length + x.shape[1]
            cache.attention = self.config.attention_enabled

        x = self.norm(x)
        carried: dict[str, Any] = {inputs.CACHE_NAME: cache}
        hidden_states: Any = (*hidden, x) if output_hidden_states else None
        output = BaseModelOutputWithPast(x, hidden_states=hidden_states, **carried)
        return output.to_tuple() if return_dict is False else output
