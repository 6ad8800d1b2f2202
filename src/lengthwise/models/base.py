"""What the model shares with its backbone: initialisation, and the switches."""

from copy import deepcopy
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn
from transformers import PreTrainedModel

from lengthwise.errors import UserError
from lengthwise.files import PathLike
from lengthwise.models import sharing
from lengthwise.models.blocks import Block, is_loaded
from lengthwise.models.config import LengthwiseConfig
from lengthwise.models.layers import blocks
from lengthwise.models.mixers import keywords
from lengthwise.nn import CCQ
from lengthwise.nn.ccq import CCQOptions
from lengthwise.nn.decay import DECAY_PARAMETERS, exempt_from_weight_decay
from lengthwise.nn.linear_mixer import LinearMixer
from lengthwise.ops.backends.dispatch import BackendName, HasBackend, check_name


class LengthwisePreTrainedModel(PreTrainedModel):
    config_class = LengthwiseConfig
    config: LengthwiseConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = ["Block", "Parallel"]
    _supports_sdpa = True
    _keep_in_fp32_modules_strict = list(DECAY_PARAMETERS)

    @classmethod
    def register_for_auto_class(cls, auto_class: object = None) -> None:
        """Does nothing. transformers would otherwise copy this code into each saved folder."""

    def save_pretrained(self, save_directory: PathLike, *args: Any, **named: Any) -> None:
        """As in transformers, with a model card and a stub for ``trust_remote_code=True``."""
        self.config.auto_map = dict(sharing.AUTO_MAP)
        if named.get("is_main_process", args[0] if args else True):
            (folder := Path(save_directory)).mkdir(parents=True, exist_ok=True)
            sharing.write_extras(folder, self.config, self.num_parameters())
        super().save_pretrained(save_directory, *args, **named)

    def tie_weights(self, *args: Any, **named: Any) -> None:
        """transformers calls this last, after it has put new parameters in place."""
        super().tie_weights(*args, **named)
        exempt_from_weight_decay(self)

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
        steps: int = 1,
    ) -> None:
        """Give CCQ to each linear-attention layer that lacks it, keeping all trained weights.

        Gated DeltaNet then differs only by the correction. GLA and Mamba2 also begin to normalise
        their queries, so they need fine-tuning.
        """
        options = CCQOptions(
            centered=centered, strength=strength, initial_strength=initial_strength
        )
        if steps != 1:
            options["steps"] = steps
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
        """Skip every attention block, with its MLP and norms, and any copy head. True undoes it.

        A skipped block costs nothing and gets no gradient. A saved model remembers the switch.
        """
        layers = [block for block in self.blocks() if block.attn.is_attention]
        if not layers and not enabled and not self.config.copy_head:
            raise UserError("This model has no attention layer to switch off.")
        self.config.attention_enabled = enabled
        for layer in layers:
            layer.absent = not enabled

    def set_copy_head(self, enabled: bool) -> None:
        """Leave the copy head out, or bring it back. A saved model remembers the switch."""
        if not enabled and self.config.copy_head is None:
            raise UserError("This model has no copy head to switch off.")
        self.config.copy_enabled = enabled

    def set_backend(self, backend: BackendName | None) -> None:
        """Run every op on this backend; None picks the fastest. It is not saved."""
        check_name(backend)
        for module in self.modules():
            if isinstance(module, HasBackend):
                module.backend = backend
