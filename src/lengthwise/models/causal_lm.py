"""The one model class."""

import os
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast

from lengthwise.files import PathLike
from lengthwise.models import inputs
from lengthwise.models.backbone import LengthwiseModel, LengthwisePreTrainedModel
from lengthwise.models.cache import LengthwiseCache
from lengthwise.models.config import LengthwiseConfig
from lengthwise.models.generation import RecurrentGenerationMixin
from lengthwise.models.interop import fla
from lengthwise.models.loss import next_token_targets, summed_loss
from lengthwise.nn.basics import Linear
from lengthwise.nn.shortcuts import is_plain
from lengthwise.ops.precision import widen
from lengthwise.tokens import IGNORE
from lengthwise.torch_private import is_transformed

# From this vocabulary size on, a training call with labels does not build its logits.
LARGE_VOCABULARY = 16384


class LengthwiseForCausalLM(LengthwisePreTrainedModel, RecurrentGenerationMixin):
    """A causal language model made of the layers that its config lists."""

    _tied_weights_keys = {"lm_head.weight": "model.embeddings.weight"}
    accepts_loss_kwargs = True

    def __init__(self, config: LengthwiseConfig) -> None:
        super().__init__(config)
        self.model = LengthwiseModel(config)
        self.lm_head = Linear(config.hidden_size, config.vocab_size)
        self.lm_head.init_std = config.init_std
        self.post_init()  # type: ignore[no-untyped-call]

    @classmethod
    def from_fla(cls, source: PathLike, *, dtype: torch.dtype = torch.float32) -> Self:
        """Load a GLA or Gated DeltaNet of flash-linear-attention, from a folder or the Hub.

        A config key or a tensor that is not understood is an error.
        """
        folder = fla.download(os.fspath(source))
        config = fla.read_config(folder)
        weights = fla.read_weights(folder, config)
        with torch.device("meta"):
            model = cls(config)
        fla.check_weights(folder, weights, model.state_dict())
        model.load_state_dict({name: x.to(dtype) for name, x in weights.items()}, assign=True)
        model.tie_weights()
        model.eval()  # type: ignore[no-untyped-call]
        return model

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        *,
        labels: Tensor | None = None,
        targets: Tensor | None = None,
        target_weights: Tensor | None = None,
        num_items_in_batch: Tensor | float | None = None,
        cu_seqlens: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        cache: LengthwiseCache | None = None,
        past_key_values: LengthwiseCache | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        output_logits: bool | None = None,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        return_dict: bool | None = None,
    ) -> Any:
        """Run the model. Arguments that are not listed here mean what they do in transformers.

        Args:
            attention_mask: A zero token does not exist, wherever in the row it stands.
            labels: Aligned with the input. Nothing is predicted across a document's end.
            targets: Instead of `labels`, what each position should predict. It is transformers'
                `shift_labels`, under a name that `Trainer` does not take for a required label.
            target_weights: How much each position's prediction counts in the mean loss.
            cu_seqlens: The offsets of documents packed in one row. `position_ids` that restart at
                0 do the same, and have no other effect.
            cache: Continued from and advanced in place. `past_key_values` is its older name.
            output_logits: False computes the loss in blocks and returns no logits. That is the
                default only in training mode, with labels and a vocabulary of 16,384 or more.
        """
        if output_attentions:
            raise ValueError("output_attentions is not supported: no layer builds attention maps")
        cache = inputs.given_cache(cache, past_key_values)
        past = 0 if cache is None else cache.length
        supervised = labels is not None or targets is not None
        base = self.model(
            input_ids,
            attention_mask,
            cu_seqlens=cu_seqlens,
            position_ids=position_ids,
            inputs_embeds=inputs_embeds,
            cache=cache,
            use_cache=False if use_cache is None and supervised else use_cache,
            output_hidden_states=output_hidden_states,
        )
        hidden = base.last_hidden_state

        if output_logits is None:
            large = self.config.vocab_size >= LARGE_VOCABULARY
            output_logits = not (supervised and self.training and large)
        logits = None
        if output_logits:
            kept = (
                slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
            )
            logits = self.lm_head(hidden[:, kept])

        loss: Any = None
        if (wanted := labels if targets is None else targets) is not None:
            if wanted.shape != hidden.shape[:2]:
                shape, got = list(hidden.shape[:2]), list(wanted.shape)
                raise ValueError(f"labels must have the input's shape {shape}, got {got}")
            if targets is None:
                mask = inputs.token_mask(attention_mask, hidden, past)
                if cu_seqlens is None:
                    cu_seqlens = inputs.packed_offsets(position_ids, hidden, mask)
                targets = next_token_targets(wanted, mask, cu_seqlens)
            shares = (targets != IGNORE) * (1.0 if target_weights is None else target_weights)
            if num_items_in_batch is None:
                num_items_in_batch = shares.sum().clamp(min=torch.finfo(shares.dtype).tiny)
            complete = isinstance(logits_to_keep, int) and logits_to_keep == 0
            loss = (
                self._loss(hidden, logits if complete else None, targets, shares)
                / num_items_in_batch
            )

        carried = {inputs.CACHE_NAME: getattr(base, inputs.CACHE_NAME)}
        output = CausalLMOutputWithPast(loss, logits, hidden_states=base.hidden_states, **carried)
        return output.to_tuple() if return_dict is False else output

    def _loss(
        self, hidden: Tensor, logits: Tensor | None, targets: Tensor, shares: Tensor
    ) -> Tensor:
        # A head with an adapter or a hook is more than its weight, so it has to be called.
        if logits is None and is_plain(self.lm_head) and not is_transformed():
            backend = self.model.norm.backend
            return summed_loss(hidden, self.lm_head.weight, targets, shares, backend)
        logits = self.lm_head(hidden) if logits is None else logits
        nats = F.cross_entropy(widen(logits).flatten(0, 1), targets.flatten(), reduction="none")
        return (nats * shares.flatten()).sum()
