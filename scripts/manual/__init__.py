"""Writes the generated parts of the README and the manual: `python -m scripts.manual`."""

from scripts.manual import conversions, delays, reference, samples, scores, speeds
from scripts.manual.pages import filled

# Importing a module registers its blocks.
__all__ = ["conversions", "delays", "filled", "reference", "samples", "scores", "speeds"]
