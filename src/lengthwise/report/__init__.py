"""Run folders in, one self-contained HTML page out. It reads files, and nothing else."""
