"""What `generate` needs in order to run on a recurrent state."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin
from transformers.generation.configuration_utils import GenerationMode

from lengthwise.models.cache import LengthwiseCache, all_or_nothing
from lengthwise.models.drafts import end_before_stop_strings
from lengthwise.models.fast_paths import FastPaths
from lengthwise.models.inputs import CACHE_NAME, given_cache
from lengthwise.torch_private import has_hooks

# A keyword of `prepare_inputs_for_generation`: the ids begin with the tokens in the cache.
WHOLE_PROMPT = "whole_prompt"


class RecurrentGenerationMixin(GenerationMixin):
    base_model: Any
    forward: Any
    __call__: Any

    @torch.no_grad()
    def generate(self, inputs: Tensor | None = None, *args: Any, **named: Any) -> Any:
        """As in transformers. A `cache` must be this model's, and cover the start of the prompt."""
        cache = given_cache(named.get("cache"), named.get("past_key_values"))
        if cache is not None and cache.length:
            self.base_model.claim(cache)
            ids = named.get("input_ids") if inputs is None else inputs
            mask = named.get("attention_mask")
            # Beside a longer mask, transformers takes the ids for the new tokens alone.
            by_ids = named.get("inputs_embeds") is None
            if ids is not None and by_ids and (mask is None or mask.shape == ids.shape):
                cache.check_prompt(ids, mask)
        with all_or_nothing(cache):
            return super().generate(inputs, *args, **named)

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def _prepare_cache_for_generation(  # type: ignore[override]
        self,
        generation_config: GenerationConfig,
        model_kwargs: dict[str, Any],
        generation_mode: GenerationMode,
        batch_size: int,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if generation_config.cache_implementation not in (None, "dynamic"):
            raise ValueError("cache_implementation is not supported: the model has its own cache")
        cache = given_cache(
            model_kwargs.pop("cache", None), model_kwargs.pop("past_key_values", None)
        )
        if generation_config.use_cache is False:
            if cache is not None:
                raise ValueError("A cache was passed with use_cache=False")
            return
        if cache is None:
            cache = LengthwiseCache()
        else:  # On some devices, transformers would otherwise run it one token past the end.
            vars(cache)["_is_user_defined"] = True
        if generation_config.is_assistant:
            cache.activate_past_recording(generation_config.max_new_tokens or 1)
        copies = max(generation_config.num_beams or 1, generation_config.num_return_sequences or 1)
        if copies > 1 and cache.batch_size == batch_size:
            cache.batch_repeat_interleave(copies)
        model_kwargs[CACHE_NAME] = cache
        # A hook around the layers, such as FSDP's, may swap their parameters at each call.
        hooked = has_hooks(self) or has_hooks(self.base_model)  # type: ignore[arg-type]
        if not hooked and "fast_paths" in inspect.signature(self.forward).parameters:
            model_kwargs["fast_paths"] = FastPaths()

    def _assisted_decoding(
        self, input_ids: Any, *args: Any, inputs_tensor: Tensor | None = None, **named: Any
    ) -> Any:
        cache = named.get(CACHE_NAME)
        if cache is None or named.get("inputs_embeds") is not None:
            raise ValueError("Assisted decoding needs use_cache=True, and ids and not embeddings")
        mask = named.get("attention_mask")
        cache.check_prompt(input_ids, mask)
        _check_something_is_new(input_ids.shape[1] - cache.length)
        # The prompt goes first. Rolling back the first draft would otherwise read it again.
        unread = input_ids[:, cache.length : -1].to(self.base_model.device)
        if unread.shape[1] and not named["generation_config"].output_hidden_states:
            mask = None if mask is None else mask[:, :-1]
            self(unread, mask, cache=cache, logits_to_keep=1)
        recording = cache.history
        cache.activate_past_recording()
        named |= {"inputs_tensor": inputs_tensor, WHOLE_PROMPT: True}
        output = super()._assisted_decoding(input_ids, *args, **named)  # type: ignore[misc]
        if recording is None:
            cache.stop_past_recording()
        else:
            cache.activate_past_recording(recording.depth)
        return output

    def _get_candidate_generator(  # type: ignore[override]
        self, *, generation_config: GenerationConfig, model_kwargs: dict[str, Any], **named: Any
    ) -> Any:
        if generation_config.assistant_early_exit is not None:
            raise ValueError("assistant_early_exit is not supported: pass an assistant_model")
        ours = isinstance(named.get("assistant_model"), RecurrentGenerationMixin)
        if ours and named.get("assistant_tokenizer") is not None:
            raise ValueError("A Lengthwise model can assist only a model with the same tokenizer")
        # The assistant gets these keywords too, but for those that are this model's own.
        own = ("fast_paths", WHOLE_PROMPT)
        shared = {name: value for name, value in model_kwargs.items() if name not in own}
        drafter = super()._get_candidate_generator(  # type: ignore[misc]
            generation_config=generation_config, model_kwargs=shared, **named
        )
        if generation_config.stop_strings is not None:
            tokenizer = named["target_tokenizer"]
            end_before_stop_strings(drafter, tokenizer, generation_config.stop_strings)
        return drafter

    def prepare_inputs_for_generation(
        self,
        input_ids: Any,
        next_sequence_length: int | None = None,
        inputs_embeds: Any = None,
        **kwargs: Any,
    ) -> Any:
        for name in ("tokenizer", "assistant_tokenizer"):  # They would reach `forward`.
            kwargs.pop(name, None)
        cache = kwargs.get(CACHE_NAME)
        # The first call of assisted decoding would feed the cached tokens a second time.
        if kwargs.pop(WHOLE_PROMPT, False) and cache is not None:
            next_sequence_length = input_ids.shape[1] - cache.length
        if next_sequence_length is not None:
            _check_something_is_new(next_sequence_length)
        return super().prepare_inputs_for_generation(
            input_ids, next_sequence_length, inputs_embeds=inputs_embeds, **kwargs
        )


def _check_something_is_new(tokens: int) -> None:
    """transformers would slice [-0:], and so feed the cached tokens a second time."""
    if tokens < 1:
        raise ValueError(
            "The cache already contains the whole prompt. Pass the cached tokens followed by at "
            "least one new token."
        )
