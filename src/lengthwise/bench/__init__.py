"""Speed beside the peers, as ratios from interleaved runs."""
