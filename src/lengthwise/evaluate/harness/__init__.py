"""Runs lm-eval's tasks. Only this package imports lm-eval, which is an extra."""

from importlib.util import find_spec

from lengthwise.errors import UserError

if not all(find_spec(name) for name in ("lm_eval", "datasets", "fuzzywuzzy", "jieba", "rouge")):
    raise UserError("lm-eval's tasks need an extra: pip install 'lengthwise[eval]'.")
