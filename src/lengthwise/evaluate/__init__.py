"""Scores by length."""
