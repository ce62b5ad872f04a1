"""Every backend and entry point behind one interface, so that one test body runs on all of them.

Tests give their data as a Polars frame or a dict of lists, with the actuals in "y" and the
predictions in "p".
"""

import math
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
import pandas as pd
import polars as pl
lazy import dask.dataframe as dd
lazy import duckdb
lazy import ibis

import frame_metrics as fm


def to_pandas(frame, dtype_backend="numpy"):
    """Convert a Polars frame to pandas, with "numpy", "nullable" or "arrow" dtypes."""
    if dtype_backend == "arrow":
        return frame.to_pandas(use_pyarrow_extension_array=True)
    return pd.DataFrame({column.name: _to_pandas_column(column, dtype_backend) for column in frame})


def _to_pandas_column(column, dtype_backend):
    if dtype_backend == "nullable" and (column.dtype.is_integer() or column.dtype.is_float()):
        return pd.array(column.to_list(), dtype=str(column.dtype))
    if column.dtype == pl.String:
        return pd.Series(column.to_list(), dtype=None if len(column) else object)
    if time_zone := getattr(column.dtype, "time_zone", None):
        return pd.to_datetime(column.to_numpy(), utc=True).tz_convert(time_zone)
    return column.to_numpy()


def to_column_lists(table):
    """Convert any result table to lists by column, with None for missing and undefined values."""
    if isinstance(table, pl.LazyFrame):
        table = table.collect()
    elif hasattr(table, "compute"):  # Dask
        table = table.compute()
    elif hasattr(table, "toArrow"):  # Spark
        table = pl.from_arrow(table.toArrow())
    elif hasattr(table, "to_pyarrow"):  # Ibis
        table = pl.from_arrow(table.to_pyarrow())
    elif hasattr(table, "pl"):  # DuckDB
        table = table.pl()
    if isinstance(table, pl.DataFrame):
        for column in table.select(pl.col(pl.Float64)):
            assert not column.is_nan().any(), "an undefined value must be null outside pandas"
        return table.to_dict(as_series=False)
    return {
        name: [None if pd.isna(value) else value for value in table[name].tolist()]
        for name in table
    }


def to_floats(values):
    return np.array([math.nan if value is None else value for value in values], float)


def assert_close(actual, expected, rtol=1e-9, atol=1e-12, message=""):
    """Assert that two sequences of numbers are close. None equals NaN."""
    np.testing.assert_allclose(
        to_floats(actual), to_floats(expected), rtol=rtol, atol=atol, err_msg=message
    )


def _to_polars(data):
    return data if isinstance(data, pl.DataFrame) else pl.DataFrame(data)


@dataclass
class Interface:
    """One way to call the package.

    Attributes:
        convert: Converts a Polars frame to the frame type under test.
        engine: The `engine` option of each call.
        kind: How results are computed. A "cluster" frame is lazy and has no row order.
        required_module: The module without which its tests are skipped.
    """

    name: str
    convert: Callable
    engine: str = "auto"
    kind: Literal["memory", "lazy", "expression", "cluster"] = "memory"
    required_module: str = "polars"

    @property
    def raises_for_invalid_rows(self):
        """Whether an invalid row raises, rather than making its segment undefined."""
        return self.kind == "memory"

    @property
    def raises_for_invalid_times(self):
        return self.raises_for_invalid_rows or self.name == "dask"

    def create_frame(self, data):
        return self.convert(_to_polars(data))

    def create_accessor(self, data):
        return fm.regmetrics(self.create_frame(data))

    def evaluate(self, data, metrics, by=None, predicted="p", **options):
        """Call `evaluate` with the actuals in "y", and return the result as lists by column."""
        data = _to_polars(data)
        if self.kind == "cluster" and "order_by" not in options and "train" not in options:
            data = data.with_row_index("row").cast({"row": pl.Int64})
            options["order_by"] = "row"
        frame = self.create_frame(data)
        if self.kind == "expression":
            return self._evaluate_expressions(frame, metrics, by, predicted, options)
        if "train" in options:
            options["train"] = self.create_frame(options["train"])
        if self.name == "pandas-groupby" and by is not None:
            frame = frame.groupby(by, dropna=False, observed=True)
            by = None
        result = fm.regmetrics(frame).evaluate(
            "y", predicted, metrics=metrics, by=by, engine=self.engine, **options
        )
        return to_column_lists(result)

    def _evaluate_expressions(self, frame, metrics, by, predicted, options):
        expressions = pl.col("y").regmetrics.evaluate(predicted, metrics=metrics, **options)
        if by is None:
            return to_column_lists(frame.select(expressions))
        if self.name == "expression-over":
            windows = [expression.over(by) for expression in expressions]
            table = frame.select(pl.col(by), *windows).unique(by)
        else:
            table = frame.group_by(by).agg(expressions)
        return to_column_lists(table.sort(by, nulls_last=True))

    def compute_values(self, data, metric, **options):
        """Return the value of one metric for each segment and model."""
        return self.evaluate(data, {"value": metric}, **options)["value"]


def _split_into_chunks(frame):
    return pl.concat([frame[:1], frame[1:3], frame[3:]], rechunk=False)


def _to_duckdb(frame):
    return duckdb.from_arrow(frame.to_arrow())


def _to_dask(frame):
    """Convert to four partitions, of which one is empty."""
    # Dask would convert decimal objects to strings, so they are cast back after partitioning.
    decimal_dtypes = to_pandas(frame.select(pl.col(pl.Decimal)), "arrow").dtypes.to_dict()
    rows = to_pandas(frame.cast({pl.Decimal: pl.String}))
    size = len(rows) // 3 + 1
    partitions = [rows[:size], rows[:0], rows[size : 2 * size], rows[2 * size :]]
    result = dd.concat([dd.from_pandas(partition, 1, sort=False) for partition in partitions])
    return result.astype(decimal_dtypes) if decimal_dtypes else result


def create_spark_interface(session):
    def convert(frame):
        signed = frame.cast({pl.UInt8: pl.Int16, pl.UInt32: pl.Int64})  # Spark has no unsigned type
        table = signed.to_arrow(compat_level=pl.CompatLevel.oldest())
        return session.createDataFrame(table).repartition(4)

    return Interface("spark", convert, kind="cluster")


def _to_plain_arrow(frame):
    """Convert to Arrow, with the types that every database has."""
    dtypes = {pl.UInt8: pl.Int16, pl.UInt32: pl.Int64, pl.Null: pl.Float64}
    dtypes |= {pl.Categorical: pl.String, pl.Enum: pl.String}
    return frame.cast(dtypes).to_arrow(compat_level=pl.CompatLevel.oldest())


def create_postgres_table(connection, frame, name=None):
    """Copy `frame` to a new table. The loader of Ibis would replace NaN by null."""
    rows = _to_plain_arrow(frame)
    name = name or f"test_{uuid.uuid4().hex}"
    table = connection.create_table(name, schema=ibis.Schema.from_pyarrow(rows.schema))
    with connection.begin() as cursor, cursor.copy(f'COPY "{name}" FROM STDIN') as copy:
        for row in frame.iter_rows():
            copy.write_row(row)
    return table


def create_postgres_interface(connection):
    return Interface("postgres", partial(create_postgres_table, connection), kind="cluster")


def create_ibis_duckdb_interface():
    return Interface(
        "ibis-duckdb", lambda frame: ibis.memtable(_to_plain_arrow(frame)), kind="cluster"
    )


INTERFACES = {
    interface.name: (interface, interface.required_module)
    for interface in [
        Interface("pandas", to_pandas, "numpy"),
        Interface("pandas-kernel", to_pandas, "compiled", required_module="llvmlite"),
        Interface("pandas-nullable", partial(to_pandas, dtype_backend="nullable"), "numpy"),
        Interface("pandas-arrow", partial(to_pandas, dtype_backend="arrow"), "numpy"),
        Interface("pandas-groupby", to_pandas),
        Interface("polars", _split_into_chunks, "numpy"),
        Interface("polars-kernel", _split_into_chunks, "compiled", required_module="llvmlite"),
        Interface("polars-lazy", pl.DataFrame.lazy, kind="lazy"),
        Interface("expression", pl.DataFrame.clone, kind="expression"),
        Interface("expression-lazy", pl.DataFrame.lazy, kind="expression"),
        Interface("expression-over", pl.DataFrame.clone, kind="expression"),
        Interface("duckdb", _to_duckdb, kind="cluster", required_module="duckdb"),
        Interface("dask", _to_dask, kind="cluster", required_module="distributed"),
    ]
}
# The interface that other interfaces are compared with.
REFERENCE = INTERFACES["pandas"][0]
