"""Evaluators that look inside a model."""
