"""The `eval` section of a recipe, and the changes that can be made to a model at test time."""

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import Field, PositiveFloat, PositiveInt

from lengthwise.errors import UserError
from lengthwise.hardware import Precision
from lengthwise.models import LengthwiseForCausalLM
from lengthwise.nn import Attention
from lengthwise.ops.backends import BackendName
from lengthwise.runs.results import Condition
from lengthwise.settings import Settings


class Changes(Settings):
    """What is None stays as it was trained. The rest goes into each score's `condition`."""

    ccq: bool | None = None
    attention: bool | None = None
    temperature: PositiveFloat | None = None  # divides the attention scores

    @property
    def condition(self) -> Condition:
        return self.model_dump(include=set(Changes.model_fields), exclude_none=True)

    @contextmanager
    def applied(self, model: LengthwiseForCausalLM) -> Iterator[None]:
        ccq, attention = model.config.ccq_enabled, model.config.attention_enabled
        layers = {m: m.temperature for m in model.modules() if isinstance(m, Attention)}
        if not layers and (self.temperature is not None or self.attention is not None):
            raise UserError("This model has no attention layer to change.")
        if self.ccq is not None:
            model.set_ccq(self.ccq)
        if self.attention is not None:
            model.set_attention(self.attention)
        for layer, temperature in layers.items():
            layer.temperature = self.temperature or temperature
        try:
            yield
        finally:
            if self.ccq is not None:
                model.set_ccq(ccq)
            model.set_attention(attention)
            for layer, temperature in layers.items():
                layer.temperature = temperature


class Options(Changes):
    """What ``lengthwise eval --set`` takes."""

    device: str = "auto"
    precision: Precision = "auto"  # fp32 on a CPU
    backend: BackendName | None = None


class EvalSettings(Settings):
    lengths: list[PositiveInt] | None = None  # None is 1, 2, 4 and 8 times the training length
    limit: PositiveInt | None = None
    conditions: list[Changes] = Field(default=[Changes()], min_length=1)
    probes: bool = False

    def lengths_for(self, training_length: int) -> list[int]:
        if self.lengths is None:
            return [training_length * factor for factor in (1, 2, 4, 8)]
        return sorted(set(self.lengths))
