"""Typed settings, changes to them by dotted key, and YAML."""
