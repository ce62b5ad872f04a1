"""Measure how often the summary makes a false claim, and how often it names a planted incident.

python -m tests.benchmarks.findings [rates]

The targets are at most 5% and at least 95%.
"""

import numpy as np

from tests.benchmarks.timing import run_parts, scale_size
from tests.report.simulations import SCENARIOS, has_false_claim, is_incident_named

REPORT_COUNT = scale_size(200)


def measure_rates():
    print("| Data | False claims | Incident named |\n|---|--:|--:|")
    for name, scenario in SCENARIOS.items():
        false_rate, named_rate = (
            np.mean([simulate(scenario, seed) for seed in range(REPORT_COUNT)])
            for simulate in (has_false_claim, is_incident_named)
        )
        print(f"| {name} | {false_rate:.1%} | {named_rate:.1%} |", flush=True)


if __name__ == "__main__":
    run_parts({"rates": measure_rates})
