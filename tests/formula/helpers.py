"""Builders of custom metrics and of large formulas."""

import frame_metrics as fm


def create_metric(formula):
    """Register `formula` as the metric named "custom", replacing any earlier one."""

    def custom():
        return formula

    return fm.metric(direction="lower")(custom)


def apply_softsign(value, repeat_count):
    """Apply x / (1 + |x|) repeatedly. As a tree, the formula doubles in size each time."""
    for _ in range(repeat_count):
        value = value / (1 + abs(value))
    return value


def apply_contraction(value, repeat_count):
    """Apply 0.99 |x - 1| repeatedly, which gives a deep formula that cannot be balanced."""
    for _ in range(repeat_count):
        value = abs(value - 1) * 0.99
    return value
