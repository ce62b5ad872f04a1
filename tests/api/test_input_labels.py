"""Labels, masks and shapes of values are respected, or raise an error."""

from collections import deque

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import frame_metrics as fm
from frame_metrics.metrics import mae, mase
from tests.interfaces import to_column_lists

ACTUALS = {"north": [1.0, 2.0, 4.0], "south": [100.0, 200.0, 400.0]}
PREDICTIONS = {"south": [110.0, 210.0, 410.0], "north": [2.0, 3.0, 5.0]}
DAYS = pd.date_range("2025-03-01", periods=9)
SALES = pd.Series([3.0, 9, 4, 12, 5, 20, 6, 7, 30], DAYS)
SHUFFLE = [2, 0, 3, 1]


def to_named_series(columns):
    return [pd.Series(values, name=name) for name, values in columns.items()]


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.DataFrame, dict, to_named_series])
def test_metric_aligns_outputs_by_name(convert):
    frame = pd.DataFrame(ACTUALS)
    predicted = convert(PREDICTIONS)
    assert list(mae(frame, predicted).items()) == [("north", 1), ("south", 10)]
    assert mae(frame, predicted, multi_output=[1, 0]) == 1
    assert frame.regmetrics.mae(["north", "south"], predicted).tolist() == [1, 10]
    scores = to_column_lists(mae(pl.DataFrame(ACTUALS), predicted))
    assert scores == {"north": [1], "south": [10]}


def test_metric_aligns_training_outputs_by_name():
    train = pd.DataFrame({"south": [0.0, 5.0], "north": [0.0, 4.0]})
    scores = mase(pd.DataFrame(ACTUALS), pd.DataFrame(PREDICTIONS), train=train)
    assert scores.tolist() == [0.25, 2]


def test_metric_rejects_outputs_with_partly_contradicting_names():
    predicted = pd.DataFrame(PREDICTIONS).rename(columns={"north": "west"})
    with pytest.raises(ValueError, match="column 'south' of predicted"):
        mae(pd.DataFrame(ACTUALS), predicted)


def test_metric_pairs_names_and_default_labels_by_position():
    frame = pd.DataFrame(ACTUALS)
    assert frame.regmetrics.mae(["north", "south"], ["south", "north"]).tolist() == [231, 231]
    assert mae(frame.set_axis([1, 2], axis=1), pd.DataFrame(frame.to_numpy())).tolist() == [0, 0]


@pytest.mark.parametrize(
    "index", [[11, 12, 13], list("abc"), pd.RangeIndex(3, name="id"), DAYS[:3]], ids=str
)
def test_metric_rejects_different_indexes(index):
    actual = pd.Series([1.0, 2.0, 3.0], [10, 11, 12])
    other = pd.Series([1.0, 2.0, 3.0], index)
    for call in (
        lambda: mae(actual, other),
        lambda: mae(actual, actual, weight=other),
        lambda: actual.to_frame("y").regmetrics.mae("y", other),
        lambda: fm.evaluate([1, 2, 3], {"a": actual, "b": other}),
    ):
        with pytest.raises(ValueError, match=r"different index labels.*\.align\("):
            call()


def test_metric_accepts_default_index_and_other_time_zone():
    assert mae(SALES, pd.Series(SALES.to_numpy() + 2)) == 2
    assert mae(pd.Series(SALES.to_numpy() + 2), SALES) == 2
    zoned = SALES.tz_localize("UTC")
    assert mae(zoned, zoned.tz_convert("Asia/Tokyo") + 2) == 2


@pytest.mark.parametrize(
    "index",
    [
        DAYS,
        DAYS.rename("day").tz_localize("Europe/Paris"),
        pd.period_range("2025-01", periods=9, freq="M"),
        pd.Index(DAYS.date),
        pd.MultiIndex.from_product([["a"], DAYS]),
    ],
    ids=["naive", "zoned", "period", "date", "level"],
)
def test_mase_orders_series_by_time_index(index):
    sales = SALES.set_axis(index)
    train = sales[:5].take([4, 1, 3, 0, 2])
    actual = sales[5:].take(SHUFFLE)
    assert mase(actual, actual + 1) == pytest.approx(3 / 38)
    assert mase(actual.to_numpy(), actual + 1) == pytest.approx(3 / 38)
    assert mase(pl.Series(actual.to_numpy()), actual + 1) == pytest.approx(3 / 38)
    for scored, training in [
        (actual, train),
        (actual.to_numpy(), train),
        (actual, [3, 9, 4, 12, 5]),
    ]:
        assert mase(scored, scored + 1, train=training) == pytest.approx(4 / 26)


def test_mase_prefers_order_by_to_time_index():
    actual = SALES[5:].take(SHUFFLE)
    assert mase(actual, actual + 1, order_by=np.arange(4)) == pytest.approx(3 / 47)


def test_mase_validates_time_index():
    with pytest.raises(ValueError, match="train"):
        mase(SALES[4:], SALES[4:] + 1, train=SALES[:6])
    repeated = pd.concat([SALES, SALES])
    assert mae(repeated, repeated + 1, missing="raise") == 1
    with pytest.raises(ValueError, match="repeats order_by=2025-03-01"):
        mase(repeated, repeated + 1)
    with pytest.raises(ValueError, match="repeated or missing time"):
        mase([1, 2], [2, 3], train=repeated)


@pytest.mark.parametrize(
    "options", [{"metrics": "mase(season=2)", "step": "1d"}, {"metrics": "mae", "ci": 0.9}]
)
def test_evaluate_uses_time_index_as_order_by(options):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"y": generator.normal(size=200).cumsum(), "p": 0.0},
        pd.date_range("2025-01-01", periods=200, name="day"),
    ).sample(150, random_state=0)
    expected = frame.regmetrics.evaluate("y", "p", order_by="day", **options)
    pd.testing.assert_frame_equal(fm.evaluate(frame["y"], frame["p"], **options), expected)


def test_mase_applies_cutoff_to_time_index_of_train():
    actual = SALES[5:]
    assert mase(actual, actual + 1, train=SALES, cutoff=DAYS[[2] * 4]) == pytest.approx(2 / 11)


@pytest.mark.parametrize("row_count", [1, 2, 3])
@pytest.mark.parametrize("convert", [np.array, pa.array, pd.Series, pl.Series])
def test_metric_reads_list_of_arrays_as_columns(convert, row_count):
    actual = np.arange(row_count) * 100.0
    predictions = [convert(actual + 1), convert(actual + 5)]
    assert mae(actual, predictions).tolist() == [1, 5]
    assert mae([convert(actual), convert(actual + 2)], predictions).tolist() == [1, 3]


def test_metric_rejects_square_nested_list_for_one_output():
    with pytest.raises(ValueError, match="rows or columns"):
        mae([1, 2], [[1, 2], [3, 4]])
    assert mae([[1, 2], [3, 4]], [[2, 2], [4, 4]]).tolist() == [1, 0]


class ArrayProvider:
    """Returns a masked array from `__array__`, as a netCDF variable does."""

    def __init__(self, values):
        self._values = values

    def __len__(self):
        return len(self._values)

    def __iter__(self):
        return iter(self._values)

    def __array__(self, dtype=None, copy=None):
        return self._values


class MaskProvider(ArrayProvider):
    """Returns the bare data from `__array__`, and has the mask as an attribute."""

    @property
    def mask(self):
        return self._values.mask

    def __array__(self, dtype=None, copy=None):
        return self._values.data


@pytest.mark.parametrize(
    "wrap",
    [
        list,
        ArrayProvider,
        MaskProvider,
        lambda values: [values],
        lambda values: deque([values]),
        lambda values: values[:, None, None],
    ],
)
def test_metric_respects_mask_inside_wrapper(wrap):
    masked = np.ma.masked_equal([1, -999, 3], -999)
    complete = np.array([2, 2, 6])
    assert np.ravel(mae(wrap(masked), complete)).tolist() == [2]
    assert np.ravel(mae(complete, wrap(masked))).tolist() == [2]


@pytest.mark.slow
def test_metric_respects_mask_inside_dask_array():
    dask_array = pytest.importorskip("dask.array")
    masked = dask_array.from_array(np.ma.masked_equal([1, -999, 3], -999), asarray=False)
    assert mae(masked, [2, 2, 6]) == 2


def test_metric_drops_trailing_axis_of_length_one():
    actual = np.arange(6.0).reshape(3, 2, 1)
    assert mae(actual, actual[..., 0] + [1, 2]).tolist() == [1, 2]
    assert mae(pl.Series(actual[:, 0]), actual[:, :1] + 4) == 4


@pytest.mark.parametrize("names", [["first", "second"], [71, 72]])
def test_numpy_scalar_names_do_not_affect_later_calls(names):
    frame = pd.DataFrame({"y": [1.0, 2.0], names[0]: [2.0, 3.0], names[1]: [1.0, 2.0]})
    assert frame.regmetrics.mae("y", np.array(names)).tolist() == [1, 0]
    assert frame.regmetrics.mae("y", "y", weight=np.array(names)[0]) == 0
    assert frame.rolling(2).regmetrics.mae("y", names[0]).iloc[-1] == 1
    frame[names[0]] = "text"
    with pytest.raises(TypeError) as raised:
        frame.regmetrics.mae("y", names[0])
    assert "np." not in str(raised.value)
