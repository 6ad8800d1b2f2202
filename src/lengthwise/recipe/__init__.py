"""Recipes: everything that decides a run, as one YAML file."""
