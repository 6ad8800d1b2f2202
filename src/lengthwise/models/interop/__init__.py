"""Models of other libraries: one adapter for each family."""
