"""A reference implementation of `evaluate` in plain Python, for the differential test.

It follows docs/rules.md and shares no code with the package. A row is a dict, None is a missing
value, and None is also an undefined score.
"""

import math
import statistics
from collections import defaultdict
from typing import NamedTuple

ALL = "All"  # the value of a key in a margin row


class Observation(NamedTuple):
    actual: float
    predicted: float
    weight: float

    @property
    def error(self):
        return self.predicted - self.actual


def compute_mean(observations, get_value):
    total = math.fsum(get_value(row) * row.weight for row in observations)
    return total / math.fsum(row.weight for row in observations)


def compute_mae(observations):
    return compute_mean(observations, lambda row: abs(row.error))


def compute_mse(observations):
    return compute_mean(observations, lambda row: row.error**2)


def compute_wmape(observations):
    denominator = compute_mean(observations, lambda row: abs(row.actual))
    return compute_mae(observations) / denominator if denominator else None


def compute_r2(observations):
    if len({row.actual for row in observations}) == 1:
        return None
    mean_actual = compute_mean(observations, lambda row: row.actual)
    variance = compute_mean(observations, lambda row: (row.actual - mean_actual) ** 2)
    return 1 - compute_mse(observations) / variance


def compute_medae(observations):
    """Whole-number weights act as repeated rows, which gives the averaged inverted CDF."""
    errors = [abs(row.error) for row in observations for _ in range(int(row.weight))]
    return statistics.median(errors)


METRICS = {
    "mae": compute_mae,
    "rmse": lambda rows: math.sqrt(compute_mse(rows)),
    "bias": lambda rows: compute_mean(rows, lambda row: row.error),
    "a20": lambda rows: compute_mean(rows, lambda row: 5 * abs(row.error) <= abs(row.actual)),
    "wmape": compute_wmape,
    "r2": compute_r2,
    "medae": compute_medae,
    "max_error": lambda rows: max(abs(row.error) for row in rows),
}


def group_rows(rows, keys):
    """Return the rows by key tuple, in key order with missing keys last."""
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[key] for key in keys)].append(row)
    order = sorted(groups, key=lambda values: [(value is None, value) for value in values])
    return {values: groups[values] for values in order}


def select_observations(rows, model, weight):
    """Return the complete rows as observations."""
    observations = [Observation(row["y"], row[model], row[weight] if weight else 1) for row in rows]
    return [observation for observation in observations if None not in observation]


def sum_observations(observations):
    actual = math.fsum(row.actual * row.weight for row in observations)
    predicted = math.fsum(row.predicted * row.weight for row in observations)
    return Observation(actual, predicted, weight=1)


def score_rows(rows, model, metrics, *, weight=None, sum_to=None):
    """Return `n`, `n_missing` and the value of each metric for one segment."""
    observations = select_observations(rows, model, weight)
    missing_count = len(rows) - len(observations)
    if sum_to is not None:
        groups = [
            select_observations(group, model, weight) for group in group_rows(rows, sum_to).values()
        ]
        observations = [sum_observations(group) for group in groups if group]
    scores = {"n": len(observations), "n_missing": missing_count}
    for metric in metrics:
        scores[metric] = METRICS[metric](observations) if observations else None
    return scores


def evaluate(rows, models, metrics, *, by=(), margins=False, **options):
    """Return the scores by (*keys, model), in result order if there are no margins."""
    key_counts = range(len(by), -1, -1) if margins else [len(by)]
    scores = {}
    for key_count in key_counts:
        segments = group_rows(rows, by[:key_count]) if key_count else {(): rows}
        pooled_keys = [ALL] * (len(by) - key_count)
        for keys, segment in segments.items():
            for model in models:
                scores[*keys, *pooled_keys, model] = score_rows(segment, model, metrics, **options)
    return scores


def evaluate_windows(rows, metric, *, window_size, min_periods, weight=None):
    """Return the metric over the trailing window of each row. `window_size=None` is expanding."""
    values = []
    for end in range(1, len(rows) + 1):
        start = 0 if window_size is None else max(end - window_size, 0)
        scores = score_rows(rows[start:end], "p", [metric], weight=weight)
        values.append(scores[metric] if scores["n"] >= min_periods else None)
    return values
