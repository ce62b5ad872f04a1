"""Functions that draw precomputed data on matplotlib Axes."""
