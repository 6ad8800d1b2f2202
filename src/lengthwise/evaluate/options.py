"""The changes that can be made to a model at test time, and the other options of scoring."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Annotated, Any

import torch
from pydantic import Field, PositiveInt, field_validator

from lengthwise.config.settings import Length, Settings, validate
from lengthwise.data.source import DataSettings
from lengthwise.data.text.corpus import ReadingSettings
from lengthwise.errors import UserError, suggest
from lengthwise.evaluate.wordings import USUAL, WORDINGS, Wording
from lengthwise.hardware import Precision
from lengthwise.models import LengthwiseForCausalLM
from lengthwise.nn import CCQ, Attention
from lengthwise.nn.linear_mixer import LinearMixer
from lengthwise.ops.backends.dispatch import BackendName
from lengthwise.runs.results import Condition


class Changes(Settings):
    """What is None stays as it was trained. The rest goes into each score's `condition`."""

    ccq: bool | None = None
    strength: float | None = Field(default=None, ge=0, le=1)  # λ, also for layers without CCQ
    steps: int | None = Field(default=None, ge=1, le=1024)  # of CCQ
    centered: bool | None = None
    attention: bool | None = None
    copy_head: bool | None = None
    temperature: float | None = Field(default=None, ge=1e-20)  # divides the attention scores
    window: Length | None = None  # the most tokens that any attention block sees

    @property
    def condition(self) -> Condition:
        return self.model_dump(include=set(Changes.model_fields), exclude_none=True)

    @contextmanager
    def applied(self, model: torch.nn.Module) -> Iterator[None]:
        if not isinstance(model, LengthwiseForCausalLM):
            if self.condition:
                raise UserError(
                    f"{next(iter(self.condition))} can be set only on a Lengthwise model."
                )
            yield
            return
        ccq, attention = model.config.ccq_enabled, model.config.attention_enabled
        layers = {m: (m.temperature, m.reach) for m in model.modules() if isinstance(m, Attention)}
        if not layers and (
            self.temperature or self.window or (self.attention is not None and not _attends(model))
        ):
            raise UserError("This model has no attention layer to change.")
        copying = model.config.copy_enabled
        if self.copy_head is not None and model.config.copy_head is None:
            raise UserError("This model has no copy head to change.")
        of_ccq = [name for name in ("strength", "steps", "centered") if name in self.condition]
        if of_ccq and self.ccq is False:
            raise UserError(f"{of_ccq[0]} has no effect while ccq is off. Set only one of them.")
        if self.ccq is not None:
            model.set_ccq(self.ccq)
        if self.attention is not None:
            model.set_attention(self.attention)
        if self.copy_head is not None:
            model.set_copy_head(self.copy_head)
        for layer, (temperature, reach) in layers.items():
            layer.temperature, layer.reach = self.temperature or temperature, self.window or reach
        try:
            with (
                nullcontext() if self.strength is None else _fixed(model, self.strength),
                _corrected(
                    model, self.model_dump(include={"steps", "centered"}, exclude_none=True)
                ),
            ):
                yield
        finally:
            if self.ccq is not None:
                model.set_ccq(ccq)
            model.set_attention(attention)
            model.set_copy_head(copying)
            for layer, (temperature, reach) in layers.items():
                layer.temperature, layer.reach = temperature, reach


def _attends(model: LengthwiseForCausalLM) -> bool:
    return bool(model.config.copy_head) or any(block.attn.is_attention for block in model.blocks())


@contextmanager
def _fixed(model: LengthwiseForCausalLM, strength: float) -> Iterator[None]:
    """Every linear layer corrects its queries with this λ, whatever it was trained with."""
    own = {mixer: mixer.ccq for mixer in model.modules() if isinstance(mixer, LinearMixer)}
    if not own:
        raise UserError("This model has no linear-attention layer to give a strength.")
    for mixer, ccq in own.items():
        centered, steps = (True, 1) if ccq is None else (ccq.centered, ccq.steps)
        mixer.ccq = CCQ(
            mixer.num_heads, mixer.key_size, centered=centered, strength=strength, steps=steps
        )
        mixer.ccq.backend = mixer.backend
    try:
        yield
    finally:
        for mixer, ccq in own.items():
            mixer.ccq = ccq


@contextmanager
def _corrected(model: LengthwiseForCausalLM, changes: dict[str, object]) -> Iterator[None]:
    """Every layer of CCQ takes these settings, and keeps its λ."""
    layers = [layer for layer in model.modules() if isinstance(layer, CCQ) and layer.corrects]
    if changes and not layers:
        raise UserError(
            f"This model does not correct its queries, so {next(iter(changes))} has no effect. "
            "Give it CCQ as well, with `strength=1`."
        )
    before = [{name: getattr(layer, name) for name in changes} for layer in layers]
    for layer in layers:
        vars(layer).update(changes)
    try:
        yield
    finally:
        for layer, own in zip(layers, before, strict=True):
            vars(layer).update(own)


class Options(Changes, ReadingSettings):
    """The `changes` that `generate` takes."""

    device: str = "auto"
    precision: Precision = "auto"  # fp32 on a CPU
    backend: BackendName | None = None


class EvalOptions(Options):
    """The `changes` that `evaluate` takes."""

    max_length: PositiveInt | None = None  # caps a prompt of lm-eval's with its answer
    depths: list[Annotated[float, Field(ge=0, le=1)]] = Field(
        default=[0.0, 0.25, 0.5, 0.75, 1.0], min_length=1
    )

    wording: str | Wording = USUAL  # of the needles

    @property
    def chosen_depths(self) -> str:
        """In words, unless they are the usual."""
        usual = self.depths == EvalOptions.model_fields["depths"].default
        return "" if usual else f"depths {' '.join(f'{depth:g}' for depth in self.depths)}"

    @field_validator("wording")
    @classmethod
    def _is_a_wording(cls, wording: str | Wording) -> str | Wording:
        if isinstance(wording, str) and wording not in WORDINGS:
            raise ValueError(f"there is no wording {wording!r}. {suggest(wording, WORDINGS)}")
        return wording

    @field_validator("depths")
    @classmethod
    def _each_once(cls, depths: list[float]) -> list[float]:
        return sorted(set(depths))


def split_changes(
    changes: Mapping[str, Any], data: DataSettings | None
) -> tuple[EvalOptions, dict[str, Any]]:
    """The options of scoring, and the settings of a generated task.

    ``data.steps`` is the task's setting where ``steps`` is also one of the options.
    """
    known = set() if data is None or data.reads_text else set(type(data).model_fields)
    own = {key: key.removeprefix("data.") for key in changes if key not in EvalOptions.model_fields}
    settings = {key: name for key, name in own.items() if name in known}
    for key in own.keys() - settings.keys() if known else ():
        hint = suggest(own[key], sorted({*known, *EvalOptions.model_fields}))
        raise UserError(f"Unknown setting {key}. {hint}")
    options = {key: value for key, value in changes.items() if key not in settings}
    return validate(EvalOptions, options), {name: changes[key] for key, name in settings.items()}
