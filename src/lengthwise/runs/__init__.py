"""The files of a run folder. Nothing here needs torch."""
