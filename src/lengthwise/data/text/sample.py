"""Text that needs no download: the topics of `help()`, which are Python's reference manual."""

import sys
from pathlib import Path
from pydoc_data.topics import topics

from lengthwise.data.text.cache import cached


def python_manual() -> Path:
    """One file of about 500 kB. Several topics repeat others, so each paragraph is kept once."""

    def build(draft: Path) -> None:
        paragraphs = dict.fromkeys(p for topic in topics.values() for p in topic.split("\n\n"))
        (draft / "manual.txt").write_text("\n\n".join(paragraphs), encoding="utf-8")

    return cached("sample", sys.version, build) / "manual.txt"
