"""The layout of a hubverse hub: `model-output/<model_id>/<round>-<model_id>.csv`, and target data.

A row of model output has the task columns, such as location and horizon, and `output_type`,
`output_type_id` and `value`. The target data has some of the task columns, and the actual.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import polars as pl

from frame_metrics.errors import format_value
from frame_metrics.io.dataset import PolarsFrame
from frame_metrics.io.formats import detect_suffix
from frame_metrics.io.fragments import add_path_to_errors
from frame_metrics.io.options import ReadOptions

MODEL_DIRECTORY = "model-output"
MODEL_COLUMN = "model_id"
TYPE_COLUMN = "output_type"
ID_COLUMN = "output_type_id"
VALUE_COLUMN = "value"
VERSION_COLUMN = "as_of"

_ORACLE_NAME = "oracle-output"
_ACTUAL_COLUMNS = ("oracle_value", "observation")
_NON_TASK_COLUMNS = (MODEL_COLUMN, TYPE_COLUMN, ID_COLUMN, VALUE_COLUMN)
_DATA_SUFFIXES = (".csv", ".parquet", ".arrow")


class Hub(NamedTuple):
    """The data files of a hub, and what their headers say.

    Attributes:
        task_columns: The columns that identify one forecast of a model.
        target_columns: The columns of the target data.
    """

    output_type: str
    model_output: Sequence[Path]
    target_data: Sequence[Path]
    task_columns: Sequence[str]
    target_columns: Sequence[str]

    @property
    def actual_column(self) -> str | None:
        return next((name for name in _ACTUAL_COLUMNS if name in self.target_columns), None)

    @property
    def join_keys(self) -> list[str]:
        return [name for name in self.task_columns if name in self.target_columns]


def find_hub(
    output_type: str, predictions: Sequence[Path], actuals: Sequence[Path], options: ReadOptions
) -> Hub | None:
    """Describe the files as a hub, or return None unless they have the column `output_type`."""
    model_output = _select_data_files(predictions)
    header = _read_header(model_output[0], options) if model_output else []
    if TYPE_COLUMN not in header:
        return None
    # A `target-data` directory can have the same actuals twice: as a time series, and per task.
    oracle_output = [path for path in actuals if _ORACLE_NAME in str(path)]
    target_data = _select_data_files(oracle_output or actuals)
    return Hub(
        output_type,
        model_output,
        target_data,
        task_columns=[name for name in header if name not in _NON_TASK_COLUMNS],
        target_columns=_read_header(target_data[0], options) if target_data else [],
    )


def _select_data_files(paths: Sequence[Path]) -> list[Path]:
    """Omit files such as the README that a hub keeps in each directory."""
    return [path for path in paths if path.suffix and detect_suffix(path) in _DATA_SUFFIXES]


def _read_header(path: Path, options: ReadOptions) -> list[str]:
    """Return the names of the columns, including those of Hive-style directories."""
    with add_path_to_errors(path, options):
        match detect_suffix(path):
            case ".parquet":
                frame = pl.scan_parquet(path, glob=False)
            case ".arrow":
                frame = pl.scan_ipc(path, glob=False)
            case _:
                frame = pl.scan_csv(path, glob=False, infer_schema=False)
        names = frame.collect_schema().names()
    partitions = [part.partition("=")[0] for part in path.parent.parts if "=" in part]
    return list(dict.fromkeys([*names, *partitions]))


def select_output_type(frame: PolarsFrame, output_type: str, description: str) -> PolarsFrame:
    """Keep the rows of `output_type`, if `frame` has that column. Raise if there are none."""
    if TYPE_COLUMN not in frame.collect_schema():
        return frame
    types = pl.col(TYPE_COLUMN).cast(pl.String)
    present = frame.lazy().select(types).unique().collect().to_series().drop_nulls().sort()
    if output_type not in present:
        raise ValueError(
            f"the {description} has no row with {TYPE_COLUMN} {output_type!r}; set --output-type "
            f"to one of {format_value(present.to_list())}"
        )
    return frame.filter(types == output_type).drop(TYPE_COLUMN)


def select_latest_version(actuals: PolarsFrame, keys: Sequence[str]) -> PolarsFrame:
    """Keep the most recently reported actual for each of `keys`, if the data has versions."""
    if VERSION_COLUMN not in actuals.collect_schema() or VERSION_COLUMN in keys:
        return actuals
    version = pl.col(VERSION_COLUMN)
    return actuals.filter(version.eq_missing(version.max().over(keys))).drop(VERSION_COLUMN)
