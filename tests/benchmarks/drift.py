"""Simulate the detection and false alarm rates of `wmape drift=28d` over 20 segments.

python -m tests.benchmarks.drift

The simulation calls the statistic of the drift check, with independent runs in place of models.
"""

from typing import NamedTuple

import numpy as np

from frame_metrics.inference.control_limits import PeriodValues
from frame_metrics.inference.drift_detection import detect_drift, split_cusum_periods
from frame_metrics.metrics.registry import resolve_metric
from tests.benchmarks.timing import scale_size

NOISE_MODELS = ("plain", "weekly", "heavy_tails", "autocorrelated", "outages", "unequal")
WINDOW_LENGTH = 28
SEGMENT_COUNT = 20
SCATTER = 0.1
HISTORY_LENGTH = 2 * WINDOW_LENGTH


class AlarmRates(NamedTuple):
    false_alarm: float  # of runs without a change, in any segment
    doubling: float  # of segments whose error doubles, in the first period
    fast_rise: float  # of segments whose error rises by 3% per period, within 14 periods
    slow_rise: float  # likewise by 1%, within 30 periods


def simulate_scores(noise_model, run_count, period_count, segment_count=SEGMENT_COUNT, seed=0):
    """Return WMAPE by [period, segment, run]."""
    generator = np.random.default_rng(seed)
    shape = (period_count, segment_count, run_count)
    noise = SCATTER * generator.normal(size=shape)
    match noise_model:
        case "weekly":  # two days in seven are 20% worse
            weekdays = (np.arange(period_count)[:, None] + np.arange(run_count)) % 7
            noise += 0.2 * (weekdays < 2)[:, None]
        case "heavy_tails":  # Student's t with 5 degrees of freedom, whose variance is 5 / 3
            noise = SCATTER * generator.standard_t(5, shape) / np.sqrt(5 / 3)
        case "autocorrelated":  # AR(1) with a coefficient of 0.5
            for period in range(1, period_count):
                noise[period] = 0.5 * noise[period - 1] + 0.75**0.5 * noise[period]
        case "outages":  # two periods of each reference window are five times as bad
            noise[[index for index in (3, 20, 31, 48) if index < period_count - 1]] += np.log(5)
        case "unequal":  # each segment has its own scatter, between 5% and 15%
            noise *= generator.uniform(0.5, 1.5, shape[1:])
        case _:
            assert noise_model == "plain"
    return generator.uniform(0.2, 0.6, shape[1:]) * np.exp(noise)


def find_alarms(scores, period):
    """Return by [segment, run] whether the period at that index fails."""
    series = PeriodValues(scores[: period + 1])
    window = range(period - WINDOW_LENGTH, period)
    numbers = np.arange(period + 1)
    signal = detect_drift(
        resolve_metric("wmape"),
        series,
        np.array(window),
        split_cusum_periods(numbers, window, is_fixed=False),
        test_count=scores.shape[1],
    )
    return signal.is_jump | signal.is_shift


def simulate_rise(noise_model, run_count, history_length, rise, period_count):
    """Return the fraction of rising segments that fail in time. One in five segments rises."""
    scores = simulate_scores(noise_model, run_count, history_length + period_count, seed=1)
    scores[history_length:, ::5] *= 1 + rise * np.arange(1, period_count + 1)[:, None, None]
    alarms = [find_alarms(scores, history_length + index) for index in range(period_count)]
    return np.any(alarms, axis=0)[::5].mean()


def simulate_alarm_rates(noise_model, run_count, history_length=HISTORY_LENGTH):
    scores = simulate_scores(noise_model, run_count, history_length + 1)
    false_alarm = find_alarms(scores, history_length).any(axis=0).mean()
    scores[-1] *= 2
    rise_run_count = max(run_count // 25, 1)
    return AlarmRates(
        false_alarm=false_alarm,
        doubling=find_alarms(scores, history_length).mean(),
        fast_rise=simulate_rise(noise_model, rise_run_count, history_length, 0.03, 14),
        slow_rise=simulate_rise(noise_model, rise_run_count, history_length, 0.01, 30),
    )


def print_alarm_rates():
    print("| Noise | History | False alarms | Doubling | 3% within 14 | 1% within 30 |")
    print("|---|--:|--:|--:|--:|--:|")
    for history_length in (HISTORY_LENGTH, WINDOW_LENGTH):
        for noise_model in NOISE_MODELS:
            rates = simulate_alarm_rates(noise_model, scale_size(5000), history_length)
            cells = " | ".join(f"{rate:.1%}" for rate in rates)
            print(f"| {noise_model} | {history_length} | {cells} |")


if __name__ == "__main__":
    print_alarm_rates()
