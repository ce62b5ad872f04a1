"""The name of a scikit-learn scorer states how its metric is transformed."""

from importlib.util import find_spec

import numpy as np
import pandas as pd
import pytest
lazy from sklearn.dummy import DummyRegressor
lazy from sklearn.model_selection import cross_validate

import frame_metrics as fm

pytestmark = pytest.mark.skipif(not find_spec("sklearn"), reason="scikit-learn is not installed")


def compute_test_scores(scoring):
    """Cross-validate a model that predicts 12 for actuals of 10, and return the first fold."""
    model = DummyRegressor(strategy="constant", constant=12)
    features = np.zeros((4, 1))
    results = cross_validate(model, features, np.full(4, 10), scoring=scoring, cv=2)
    return {name: scores[0] for name, scores in results.items() if name.startswith("test_")}


def test_scorers_name_negated_and_distance_scores():
    assert compute_test_scores(fm.scorers(["a20", "rmse", "bias", "median_ratio"])) == {
        "test_a20": 1,
        "test_neg_rmse": -2,
        "test_neg_abs_bias": -2,
        "test_neg_abs_median_ratio_minus_1": pytest.approx(-0.2),
    }


def test_scorers_return_unchanged_values_if_plain():
    scores = compute_test_scores(fm.scorers(["rmse", "bias", "mean_actual"], plain=True))
    assert scores == {"test_rmse": 2, "test_bias": 2, "test_mean_actual": 10}


def test_scorers_expand_family_to_rankable_metrics():
    assert list(fm.scorers("totals")) == ["neg_abs_actual_to_expected_minus_1"]


def test_scorer_rejects_metric_with_further_columns():
    with pytest.raises(ValueError, match="column 'q'"):
        fm.scorer("relative_mae(baseline=q)")


class FixedRegressor:
    """An estimator that returns the predictions it was given."""

    def __init__(self, predictions):
        self._predictions = predictions

    def __sklearn_tags__(self):
        return DummyRegressor().__sklearn_tags__()

    def predict(self, features):
        return self._predictions


@pytest.mark.parametrize(
    "predictions",
    [
        np.array([1.0, np.nan, 3.0]),
        np.ma.masked_equal([1, 2, 3], 2),
        pd.Series([1, None, 3], dtype="Int64"),
        [1, None, 3],
    ],
)
def test_scorer_requires_prediction_only_for_rows_with_actual(predictions):
    scorer = fm.scorer("mae")
    with pytest.raises(ValueError, match="lack 1 values"):
        scorer(FixedRegressor(predictions), None, [2, 2, 2])
    assert scorer(FixedRegressor(predictions), None, np.ma.masked_equal([2, 0, 2], 0)) == -1


def test_scorer_aligns_outputs_by_name_and_reads_lists_as_rows():
    actual = pd.DataFrame({"a": [1.0, 2.0, 3.0], "b": [50.0, 60.0, np.nan]})
    scorer = fm.scorer("mae")
    assert scorer(FixedRegressor(actual[["b", "a"]] + 1), None, actual) == -1
    assert scorer(FixedRegressor(list(actual.to_numpy() + 1)), None, actual) == -1
