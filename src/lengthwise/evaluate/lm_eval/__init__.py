"""The tasks of lm-eval. Only this package imports that extra, and only once a task needs it."""
