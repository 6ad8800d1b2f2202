"""Sequence models that keep their state and recall past their training length."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lengthwise import jobs, nn, ops
    from lengthwise.errors import StudyError, UserError
    from lengthwise.models import (
        LengthwiseCache,
        LengthwiseConfig,
        LengthwiseForCausalLM,
        LengthwiseModel,
        speed_up,
    )

__all__ = [
    "LengthwiseCache",
    "LengthwiseConfig",
    "LengthwiseForCausalLM",
    "LengthwiseModel",
    "StudyError",
    "UserError",
    "jobs",
    "nn",
    "ops",
    "speed_up",
]


def __getattr__(name: str) -> Any:
    """Load each name on first use: torch and transformers take seconds to import."""
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in ("jobs", "nn", "ops"):
        return import_module(f"{__name__}.{name}")
    home = "errors" if name.endswith("Error") else "models"
    return getattr(import_module(f"{__name__}.{home}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
