"""The table of registered metrics."""

import polars as pl

from frame_metrics.metrics.registry import definitions


class _UntruncatedFrame(pl.DataFrame):
    """A DataFrame that displays all of its rows, columns and text."""

    def __str__(self) -> str:
        with _disable_truncation():
            return super().__str__()

    def _repr_html_(self, **options: bool) -> str:
        with _disable_truncation():
            return super()._repr_html_(**options)


def _disable_truncation() -> pl.Config:
    return pl.Config(
        tbl_rows=-1,
        tbl_cols=-1,
        fmt_str_lengths=1000,
        fmt_table_cell_list_len=-1,
        tbl_width_chars=-1,
    )


def catalog() -> pl.DataFrame:
    """Return a table with one row for each registered metric, including custom metrics."""
    rows = [
        {
            "name": definition.name,
            "family": definition.family,
            "direction": definition.direction,
            "best": None if isinstance(definition.best, str) else definition.best,
            "range": list(definition.range),
            "unit": definition.unit,
            "options": list(definition.parameters),
            "description": definition.summary,
        }
        for definition in definitions.values()
    ]
    dtypes: dict[str, pl.DataType] = {"best": pl.Float64(), "options": pl.List(pl.String)}
    return _UntruncatedFrame(pl.DataFrame(rows, schema_overrides=dtypes).sort("family", "name"))
