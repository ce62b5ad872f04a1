"""Time rankings against arch's `MCS` and `fev.leaderboard`.

    python -m tests.benchmarks.ranking [arch] [fev] [segments]

fev pins older versions of some libraries, so install it and arch in a separate environment.
arch's time includes neither building its loss matrix nor a first import.
"""

import numpy as np
import pandas as pd
lazy from arch.bootstrap import MCS
lazy from fev import analysis, leaderboard

import frame_metrics as fm
from tests.benchmarks.timing import (
    measure_best_time,
    print_comparison,
    print_table_header,
    run_parts,
    scale_size,
    time_call,
)

MODEL_COUNT = 50


def create_forecasts(row_count):
    """Return a frame and its models, which differ so little that most stay in the set."""
    generator = np.random.default_rng(0)
    y = generator.normal(100, 10, row_count)
    stds = 1 + np.linspace(0, 5, MODEL_COUNT) / row_count**0.5
    models = {f"m{index}": generator.normal(y, std) for index, std in enumerate(stds)}
    return pd.DataFrame({"y": y, "t": np.arange(row_count), **models}), list(models)


def compare_with_arch():
    print_table_header("The model confidence set of 50 models on one series, 1,000 resamples")
    for row_count in (2_000, scale_size(100_000)):
        frame, models = create_forecasts(row_count)
        losses = (frame[models].to_numpy() - frame[["y"]].to_numpy()) ** 2
        peer_seconds = time_call(MCS(losses, size=0.05, reps=1000, seed=0).compute)
        seconds = measure_best_time(
            lambda frame=frame, models=models: frame.regmetrics.rank_models(
                "y", models, metric="mse", order_by="t"
            )
        )
        print_comparison(f"{row_count:,} rows", seconds, {"arch": peer_seconds})


def compare_with_fev():
    print_table_header("A leaderboard with intervals")
    task, model = np.indices((100, 30)).reshape(2, -1)
    scores = pd.DataFrame(
        {
            "dataset_path": [f"task {index}" for index in task],
            "model_name": [f"m{index}" for index in model],
            "test_error": np.random.default_rng(0).lognormal(model / 100, 0.3),
        }
    )
    summaries = scores.reindex(columns=list(analysis.RESULTS_DTYPES)).assign(
        fev_version=analysis.LAST_BREAKING_VERSION,
        training_time_s=0.0,
        inference_time_s=0.0,
        trained_on_this_dataset=False,
    )

    def run_peer():
        return leaderboard(summaries, baseline_model="m0", n_resamples=1000)

    def rank_scores():
        return fm.rank_scores(
            scores,
            score="test_error",
            model="model_name",
            task="dataset_path",
            baseline="m0",
            ratio_bounds=(0.01, 100),
        )

    table = rank_scores().set_index("predicted")
    expected = run_peer().loc[table.index]
    for name in ("skill_score", "win_rate"):
        np.testing.assert_allclose(table[name], expected[name], atol=1e-12)
    seconds_by_peer = {"fev": measure_best_time(run_peer)}
    print_comparison("100 tasks of 30 models", measure_best_time(rank_scores), seconds_by_peer)


def time_segments():
    print("\n### 50 models in 1,000 segments of 100 rows\n\n| Rows | Seconds |\n|---|--:|")
    frame, models = create_forecasts(scale_size(100_000))
    accessor = frame.assign(k=frame["t"] % 1000).regmetrics
    for name, options in {"Independent": {}, "In time order": {"order_by": "t"}}.items():
        seconds = time_call(
            lambda options=options: accessor.rank_models("y", models, by="k", **options)
        )
        print(f"| {name} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    run_parts({"arch": compare_with_arch, "fev": compare_with_fev, "segments": time_segments})
