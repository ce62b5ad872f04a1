"""The public entry points: accessors, array functions, scorers, `Report` and `History`."""
