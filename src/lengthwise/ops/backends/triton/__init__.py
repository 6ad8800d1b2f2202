"""The `triton` backend. Only `support` may be imported where Triton is missing."""
