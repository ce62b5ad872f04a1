"""Reads a set of files as one frame, inferring one type per column from all of the files."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import polars as pl

from frame_metrics.evaluation.dimensions import MAX_DISCRETE_VALUES
from frame_metrics.io.columns import TYPED_PREFIX, ColumnRoles, select_column, validate_cells
from frame_metrics.io.fragments import Fragment, ReadContext, add_path_to_errors, read_fragments
from frame_metrics.io.numbers import (
    parse_integer,
    parse_number,
    strip_missing,
    strip_zero_fraction,
)
from frame_metrics.io.options import ReadOptions
from frame_metrics.io.times import (
    format_with_offset,
    parse_iso_date,
    parse_iso_datetime,
    parse_times,
)
from frame_metrics.planning.times import UTC_OFFSET_PATTERN

type PolarsFrame = pl.DataFrame | pl.LazyFrame
# Builds the expression that computes one column from a fragment.
type _Projection = Callable[[Fragment], pl.Expr]
# Parses a text expression, with null for unparsable text.
type _Parser = Callable[[pl.Expr], pl.Expr]

MAX_CELLS_IN_MEMORY = 8 << 20

# Each test runs on the leading rows first, which usually decides it without a full scan.
_PREDICATE_SAMPLE_ROWS = 1000
_CARDINALITY_SAMPLE_ROWS = 10_000

_WIDE_INTEGER_TYPES = (pl.UInt64, pl.Int128, pl.UInt128)  # which Int64 cannot hold
_MAX_EXACT_INTEGER = 2**53 - 1  # above it, a float64 can stand for several integers


def read_dataset(paths: Sequence[Path], roles: ColumnRoles, context: ReadContext) -> PolarsFrame:
    """Read the columns in `roles`: as a DataFrame up to `MAX_CELLS_IN_MEMORY`, else lazily."""
    fragments = read_fragments(paths, roles, context)
    if not fragments:
        raise ValueError(f"{paths[0]}: the file is empty, or has only a header")
    absent_columns = [
        name
        for name in roles.optional
        if not all(fragment.has_column(name) for fragment in fragments)
    ]
    roles = roles.drop_columns(absent_columns)
    projections = {
        name: _infer_projection(fragments, name, roles, context.options) for name in roles.columns
    }
    frames = [
        fragment.frame.select(
            project(fragment).alias(name) for name, project in projections.items()
        )
        for fragment in fragments
    ]
    frame = pl.concat(frames)
    if context.labels is not None:
        frame = frame.with_columns(
            context.labels.unify_case(name, select_column(name))
            for name, dtype in frame.collect_schema().items()
            if name in roles.labels and dtype == pl.String
        )
    cell_count = len(projections) * sum(fragment.row_count for fragment in fragments)
    return frame.collect() if cell_count <= MAX_CELLS_IN_MEMORY else frame


def unify_key_types(frames: Sequence[PolarsFrame], names: Sequence[str]) -> list[PolarsFrame]:
    """Convert each key column in `names` to one type across separately read `frames`."""
    fragments = [Fragment(Path(), frame.lazy()) for frame in frames]
    unified = list(frames)
    for name in names:
        if len({fragment.get_dtype(name) for fragment in fragments}) > 1:
            project = _infer_projection(fragments, name, ColumnRoles(), ReadOptions())
            unified = [
                frame.with_columns(project(fragment).alias(name))
                for frame, fragment in zip(unified, fragments, strict=True)
            ]
    return unified


def _infer_projection(
    fragments: Sequence[Fragment], name: str, roles: ColumnRoles, options: ReadOptions
) -> _Projection:
    """Return the projection that gives column `name` the same type in all `fragments`."""
    dtypes = {fragment.get_dtype(name) for fragment in fragments}
    requires_dates = name in roles.dates
    has_numeric_dates = requires_dates and any(dtype.is_numeric() for dtype in dtypes)
    has_final_type = len(dtypes) == 1 and pl.String not in dtypes and not has_numeric_dates
    if has_final_type:
        return lambda _: select_column(name)
    if name in roles.numbers:
        return partial(_select_float64, name=name)
    if name not in roles.times and not any(dtype.is_temporal() for dtype in dtypes):
        return _infer_label_projection(fragments, name, is_binnable=name in roles.binnable)

    infer_times = partial(_infer_time_projection, fragments, name, options, requires_dates)
    if name not in roles.instants:
        return infer_times(to_utc=False)
    if name not in roles.local_times:
        return infer_times(to_utc=True)

    def lacks_offset(fragment: Fragment) -> pl.Expr:
        return ~fragment.select_text(name).str.contains(UTC_OFFSET_PATTERN)

    local_times = infer_times(to_utc=False)
    if _is_always_true(fragments, lacks_offset):
        return local_times
    instants = infer_times(to_utc=True)
    return lambda fragment: format_with_offset(local_times(fragment), instants(fragment))


def _select_float64(fragment: Fragment, name: str) -> pl.Expr:
    """Widen a column to Float64. A narrower float keeps its shortest decimal, as in a CSV file."""
    dtype = fragment.get_dtype(name)
    if not (dtype.is_numeric() or dtype in (pl.Boolean, pl.Null)):
        raise ValueError(f"{fragment.path}: column {name!r} must be numeric, not {dtype}")
    values = select_column(name)
    if dtype.is_float() and dtype != pl.Float64:  # otherwise 1.2 would become 1.2000000477
        values = values.cast(pl.String)
    return values.cast(pl.Float64)


def _infer_label_projection(
    fragments: Sequence[Fragment], name: str, *, is_binnable: bool
) -> _Projection:
    """Keep labels as text, unless they are numbers that need binning or have several formats."""

    def select_text(fragment: Fragment) -> pl.Expr:
        return fragment.select_text(name)

    def select_integer_text(fragment: Fragment) -> pl.Expr:
        return strip_zero_fraction(select_text(fragment))

    def select_number(fragment: Fragment) -> pl.Expr:
        return parse_number(select_text(fragment), fragment.decimal_mark)

    def is_number_or_missing(fragment: Fragment) -> pl.Expr:
        is_missing = strip_missing(select_text(fragment)).is_null()
        return select_number(fragment).is_not_null() | is_missing

    def is_integral(fragment: Fragment) -> pl.Expr:
        return (select_number(fragment) % 1).fill_nan(0) == 0

    def is_exact_as_float(fragment: Fragment) -> pl.Expr:
        is_stored_as_float = fragment.get_dtype(name).is_float()
        return (
            select_number(fragment).fill_nan(0).abs() <= _MAX_EXACT_INTEGER
        ) | is_stored_as_float

    def lacks_negative_exponent(fragment: Fragment) -> pl.Expr:
        return ~select_text(fragment).str.contains("[eE]-")

    dtypes = [fragment.get_dtype(name) for fragment in fragments]
    has_floats = any(dtype.is_float() for dtype in dtypes)
    if pl.Boolean in dtypes:
        return lambda fragment: select_text(fragment).str.to_lowercase()
    if all(dtype.is_integer() and dtype not in _WIDE_INTEGER_TYPES for dtype in dtypes):
        return lambda _: select_column(name).cast(pl.Int64)
    is_numeric = all(dtype.is_numeric() for dtype in dtypes)
    if is_numeric and _is_always_true(fragments, is_exact_as_float):
        return partial(_select_float64, name=name)
    if _is_parsable(fragments, select_text, parse_integer):
        return select_text
    if not _is_always_true(fragments, is_number_or_missing):
        return select_integer_text if has_floats else select_text
    if _is_always_true(fragments, is_integral) or not _is_always_true(fragments, is_exact_as_float):
        return select_integer_text
    if (
        has_floats
        or (is_binnable and _has_high_cardinality(fragments, select_number))
        or not _is_always_true(fragments, lacks_negative_exponent)  # 1e-05 equals 0.00001
    ):
        return select_number
    return select_integer_text


def _infer_time_projection(
    fragments: Sequence[Fragment],
    name: str,
    options: ReadOptions,
    requires_dates: bool,
    *,
    to_utc: bool,
) -> _Projection:
    """Parse a column as datetimes, or as integer steps if nothing requires dates."""
    stored_dtype = _unify_stored_time_types(fragments, name, to_utc)
    select_stored = partial(_select_stored_times, name=name, to_utc=to_utc)
    select_text = partial(_select_time_text, name=name)

    def project(parse: _Parser, fragment: Fragment) -> pl.Expr:
        parsed = parse(select_text(fragment))
        stored = select_stored(fragment)
        if not has_stored_times:
            return parsed
        parsed = parsed.cast(stored_dtype)
        return parsed if stored is None else pl.coalesce(stored.cast(stored_dtype), parsed)

    has_stored_times = any(select_stored(fragment) is not None for fragment in fragments)
    allows_steps = not (requires_dates or options.date_format or has_stored_times)
    vectorized_parsers: list[_Parser] = []
    if allows_steps:
        vectorized_parsers.append(parse_integer)
    if not options.date_format:
        vectorized_parsers += [parse_iso_date, parse_iso_datetime]
    for parse in vectorized_parsers:
        if _is_parsable(fragments, select_text, parse):
            return partial(project, parse)
    return partial(project, _build_lookup_parser(fragments, name, options, allows_steps, to_utc))


def _unify_stored_time_types(fragments: Sequence[Fragment], name: str, to_utc: bool) -> pl.Datetime:
    """Return the type that holds the stored times of all `fragments`, or raise if none does."""
    paths_by_dtype = {fragment.get_dtype(name): fragment.path for fragment in fragments}
    dtypes = [dtype for dtype in paths_by_dtype if dtype.is_temporal()]
    datetimes = [dtype for dtype in dtypes if isinstance(dtype, pl.Datetime)]
    zoned_count = sum(dtype.time_zone is not None for dtype in datetimes)
    mixes_zones = to_utc and 0 < zoned_count < len(dtypes)
    if mixes_zones or any(dtype not in (pl.Date, pl.Datetime) for dtype in dtypes):
        types = " and ".join(f"{dtype} in {path}" for dtype, path in paths_by_dtype.items())
        raise ValueError(f"column {name!r} is {types}; store it with one type")
    return pl.Datetime("ns" if any(dtype.time_unit == "ns" for dtype in datetimes) else "us")


def _build_lookup_parser(
    fragments: Sequence[Fragment], name: str, options: ReadOptions, allows_steps: bool, to_utc: bool
) -> _Parser:
    """Parse each distinct text once, since `parse_times` is slow, and return a table lookup."""
    distinct = _concatenate(fragments, partial(_select_time_text, name=name)).unique()
    pairs = distinct.collect(engine="streaming").select(
        text=pl.first(), stripped=strip_zero_fraction(strip_missing(pl.first()))
    )
    texts, stripped_texts = pairs.drop_nulls().sort("text")
    times = stripped_texts.cast(pl.Int64, strict=False)
    if not allows_steps or times.has_nulls():
        times = parse_times(stripped_texts.to_list(), name, options.date_format, to_utc=to_utc)
    if times.has_nulls():
        _raise_for_invalid_times(fragments, name, texts.filter(times.is_null()), options)
    return lambda text: text.replace_strict(texts, times, default=None, return_dtype=times.dtype)


def _raise_for_invalid_times(
    fragments: Sequence[Fragment], name: str, invalid_texts: pl.Series, options: ReadOptions
) -> None:
    """Raise a ValueError that names the first file and row with one of `invalid_texts`."""
    reason = "is not a date; correct it, or set --date-format"
    for fragment in fragments:
        for file_fragment in fragment.children or [fragment]:
            is_invalid = _select_time_text(file_fragment, name).is_in(invalid_texts.implode())
            with add_path_to_errors(file_fragment.path, options):
                validate_cells(file_fragment.frame, name, is_invalid, reason)


def _select_time_text(fragment: Fragment, name: str) -> pl.Expr:
    """Select the values of a time column that need parsing."""
    if fragment.get_dtype(name).is_temporal():
        return pl.lit(None, pl.String)
    return fragment.select_text(name)


def _select_stored_times(fragment: Fragment, name: str, to_utc: bool) -> pl.Expr | None:
    """Select the values that the file stores with a temporal type, or None if it has none."""
    stored_name = TYPED_PREFIX + name if fragment.has_column(TYPED_PREFIX + name) else name
    dtype = fragment.get_dtype(stored_name)
    if not dtype.is_temporal():
        return None
    times = select_column(stored_name)
    if isinstance(dtype, pl.Datetime) and dtype.time_zone:
        if to_utc:
            times = times.dt.convert_time_zone("UTC")
        times = times.dt.replace_time_zone(None)
    return times


def _concatenate(fragments: Sequence[Fragment], project: _Projection) -> pl.LazyFrame:
    return pl.concat(
        fragment.frame.select(project(fragment).alias("value")) for fragment in fragments
    )


def _is_always_true(fragments: Sequence[Fragment], predicate: _Projection) -> bool:
    """Return whether `predicate` is true or null on every row."""
    values = _concatenate(fragments, predicate)
    return all(
        rows.select(pl.first().all()).collect(engine="streaming").item()
        for rows in (values.head(_PREDICATE_SAMPLE_ROWS), values)
    )


def _is_parsable(fragments: Sequence[Fragment], select_text: _Projection, parse: _Parser) -> bool:
    def is_parsed_or_null(fragment: Fragment) -> pl.Expr:
        text = select_text(fragment)
        return parse(text).is_not_null() | text.is_null()

    return _is_always_true(fragments, is_parsed_or_null)


def _has_high_cardinality(fragments: Sequence[Fragment], project: _Projection) -> bool:
    """Return whether there are enough distinct values for a report to bin them."""
    values = _concatenate(fragments, project).drop_nulls()
    return any(
        len(rows.unique().collect(engine="streaming")) > MAX_DISCRETE_VALUES
        for rows in (values.head(_CARDINALITY_SAMPLE_ROWS), values)
    )
