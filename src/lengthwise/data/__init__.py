"""What a model trains on: text as token shards, or a generated task."""

from typing import Annotated

from pydantic import Field

from lengthwise.data.pairs import PairsTask
from lengthwise.data.recall import RecallTask
from lengthwise.data.text import TextData

__all__ = ["DataSettings", "PairsTask", "RecallTask", "TextData"]

DataSettings = Annotated[TextData | RecallTask | PairsTask, Field(discriminator="task")]
