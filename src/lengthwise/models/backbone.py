"""Embeddings and layers: everything of the model but its output head."""

from bisect import bisect_right
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPast

from lengthwise import hardware
from lengthwise.errors import UserError
from lengthwise.models import inputs
from lengthwise.models.base import LengthwisePreTrainedModel
from lengthwise.models.blocks import bounded_states, build_stack
from lengthwise.models.cache import LengthwiseCache, all_or_nothing
from lengthwise.models.config import LengthwiseConfig
from lengthwise.models.fast_paths import FastPaths, prefill
from lengthwise.models.owner import Owner
from lengthwise.nn.basics import RMSNorm
from lengthwise.nn.copy_head import CopyHead
from lengthwise.nn.mixer import Call
from lengthwise.nn.options import MOST_TOKENS
from lengthwise.ops import checks
from lengthwise.ops.packing import count_sequences

PROMPT_PIECE = 2048  # tokens of each sequence that `read` takes at a time


@dataclass
class BackboneOutput(BaseModelOutputWithPast):
    lookups: Any = None  # what the copy head may copy, if the model has one


class LengthwiseModel(LengthwisePreTrainedModel):
    """The model without its output head. Its arguments are those of `LengthwiseForCausalLM`."""

    _input_embed_layer = "embeddings"
    _gradient_checkpointing_func: Callable[..., Any]

    def __init__(self, config: LengthwiseConfig) -> None:
        super().__init__(config)
        self.embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = build_stack(config.layers, config)
        self.norm = RMSNorm(config.hidden_size, config.norm_eps)
        self.copy_head = None
        if config.copy_head is not None:
            try:
                self.copy_head = CopyHead(config.hidden_size, **config.copy_head)
            except ValueError as error:
                raise UserError(f"copy_head: {error}.") from None
        self.gradient_checkpointing = False
        self._apply_saved_switches()
        # How a cache tells this model from others, and notices a switch, at each decoded token.
        self.instance = object()
        self.revision = 0
        self.register_load_state_dict_post_hook(_becomes_another_model)  # type: ignore[no-untyped-call]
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
        fast_paths: FastPaths | None = None,
        **packing: Any,
    ) -> Any:
        cu_seqlens = inputs.given_offsets(cu_seqlens, packing)
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Pass exactly one of input_ids and inputs_embeds")
        if input_ids is not None:
            inputs.check_ids(input_ids)
        x = self.embeddings(input_ids) if inputs_embeds is None else inputs_embeds
        cache = inputs.given_cache(cache, past_key_values)
        if cache is None and (self.config.use_cache if use_cache is None else use_cache):
            cache = LengthwiseCache()
        mask = inputs.token_mask(attention_mask, x, 0 if cache is None else cache.length)
        if cu_seqlens is None:
            cu_seqlens = inputs.packed_offsets(position_ids, x, mask)
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states

        if self.copies and input_ids is None:
            raise ValueError("A model with a copy head needs input_ids, and not inputs_embeds")

        after, hidden = [], []
        lookups = None
        choose = (FastPaths() if fast_paths is None else fast_paths).for_input(x, cache is not None)
        before = self._states(cache, x, cu_seqlens)
        # Nothing is left that could refuse a decoded token, so it needs no copy of the state.
        decoding = x.shape[1] == 1 and inputs_embeds is None and cu_seqlens is None
        # `generate`, which passes the fast paths, has compared the weights already.
        quickly = decoding or fast_paths is not None
        owner = None if cache is None else self.claim(cache, quickly)
        continuing = input_ids if cu_seqlens is None else None
        with (
            all_or_nothing(None if decoding else cache),
            nullcontext() if cache is None else cache.advancing(self, continuing, mask),
        ):
            for layer, state in zip(self.layers, before, strict=True):
                early = x
                if output_hidden_states:
                    hidden.append(x)
                if self.gradient_checkpointing and self.training and torch.is_grad_enabled():
                    x, state = self._checkpointed(layer, x, state, mask, cu_seqlens)
                else:
                    x, state = choose(layer)(x, state, mask, cu_seqlens)
                if cache is not None:
                    after.append(state)
            x = self.norm(x)
            if self.copies:
                lookups = self._look_up(early, x, input_ids, cache, mask, cu_seqlens)
            if cache is not None:
                cache.states = after
                cache.owner = owner
                cache.note_tokens(continuing, mask, x.shape[1])

        carried: dict[str, Any] = {inputs.CACHE_NAME: cache}
        hidden_states: Any = (*hidden, x) if output_hidden_states else None
        output = BackboneOutput(x, hidden_states=hidden_states, lookups=lookups, **carried)
        return output.to_tuple() if return_dict is False else output

    @property
    def copies(self) -> bool:
        config = self.config
        return self.copy_head is not None and config.attention_enabled and config.copy_enabled

    @torch.no_grad()
    def read(
        self, input_ids: Tensor, cache: LengthwiseCache, attention_mask: Tensor | None = None
    ) -> None:
        """See `LengthwiseForCausalLM.read`."""
        inputs.check_ids(input_ids)
        if inputs.given_cache(cache, None) is None:
            raise TypeError("cache must be a LengthwiseCache, got None")
        self.check_room(len(input_ids), cache.length + input_ids.shape[1])
        mask = inputs.token_mask(attention_mask, input_ids, cache.length)
        owner = self.claim(cache)
        with all_or_nothing(cache):
            for start in range(0, input_ids.shape[1], PROMPT_PIECE):
                piece = slice(start, start + PROMPT_PIECE)
                self._prefill_piece(
                    input_ids[:, piece], cache, None if mask is None else mask[:, piece]
                )
                cache.owner = owner

    def _prefill_piece(self, ids: Tensor, cache: LengthwiseCache, mask: Tensor | None) -> None:
        x = self.embeddings(ids)
        before = self._states(cache, x, None)
        with cache.advancing(self, ids, mask):
            x, after = prefill(self.layers, x, before, mask, FastPaths().for_input(x))
            if self.copies:
                self._look_up(x, None, ids, cache, mask, None)
            cache.states = after
            cache.note_tokens(ids, mask, ids.shape[1])

    def claim(self, cache: LengthwiseCache, quickly: bool = False) -> Owner:
        """Refuse another model's cache. Returns this model as the cache's next owner.

        `quickly` trusts that the weights of the model that filled the cache have not changed.
        """
        copies = self.copies
        now = Owner(self.instance, (self.revision, copies))
        if quickly and cache.owner is not None and cache.owner.is_still(now):
            return cache.owner
        now = now.described(self, self.config, copies)
        if cache.owner is not None:
            cache.owner.check(now)
        return now

    def cache_bytes(self, tokens: int) -> int:
        """By how much the cache of one sequence has grown after so many tokens."""
        parts: list[Any] = [block.attn for block in self.blocks() if not block.absent]
        parts += [self.copy_head] if self.copies else []
        kind = self.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else self.dtype
        return sum(part.cache_bytes(tokens, dtype) for part in parts)

    def bytes_per_token(self) -> int:
        """By how much the cache of one sequence grows, once every window is full."""
        return self.cache_bytes(MOST_TOKENS + 1) - self.cache_bytes(MOST_TOKENS)

    def bounded_states(self, cache: LengthwiseCache) -> list[Any]:
        """`cache.states`, each at its full size. A state that grows without bound is None."""
        return bounded_states(self.layers, cache.states)

    def check_room(self, rows: int, length: int) -> None:
        """Refuse a length whose cache alone would not fit in the device's memory."""
        needed = rows * self.cache_bytes(length)
        room = hardware.memory(self.device)
        if needed > room:
            most = bisect_right(range(1, length), room // rows, key=self.cache_bytes)
            raise UserError(
                f"The cache of {rows * length:,} tokens would take {needed / 1e9:,.1f} GB, "
                f"and {self.device} has {room / 1e9:,.1f}. At most {rows * most:,} tokens fit, "
                "less the model."
            )

    def _states(
        self, cache: LengthwiseCache | None, x: Tensor, cu_seqlens: Tensor | None
    ) -> list[Any]:
        """Each layer's state."""
        if cache is None or not cache.states:
            return [None] * len(self.layers)
        if len(cache.states) != len(self.layers):
            raise ValueError("This cache belongs to a model with other layers: start afresh")
        sequences = checks.sequences(cu_seqlens, x)
        if cache.batch_size not in (0, sequences):
            raise ValueError(f"state contains {cache.batch_size} sequences, but x has {sequences}")
        return cache.states

    def _checkpointed(self, layer: nn.Module, x: Tensor, state: Any, *layout: Tensor | None) -> Any:
        checkpoint = self._gradient_checkpointing_func
        if state is not None and getattr(checkpoint, "keywords", {}).get("use_reentrant"):
            raise ValueError(
                "Reentrant checkpointing would lose the gradients that pass through a cache: "
                "enable checkpointing with use_reentrant=False"
            )
        return checkpoint(layer, x, state, *layout)

    def _look_up(
        self,
        early: Tensor,
        hidden: Tensor | None,
        ids: Tensor | None,
        cache: LengthwiseCache | None,
        mask: Tensor | None,
        cu_seqlens: Tensor | None,
    ) -> Any:
        assert self.copy_head is not None
        call = Call(mask, cu_seqlens, count_sequences(early, cu_seqlens), inplace=cache is not None)
        lookups, state = self.copy_head(
            early, hidden, ids, None if cache is None else cache.copying, call
        )
        if cache is not None:
            cache.copying = state
        return lookups


def _becomes_another_model(model: LengthwiseModel, incompatible_keys: object) -> None:
    model.instance = object()
