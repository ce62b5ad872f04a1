"""Joins the actuals from the `--actuals` files to the predictions."""

from collections.abc import Sequence

import polars as pl

from frame_metrics.io.columns import select_column
from frame_metrics.io.dataset import PolarsFrame, unify_key_types
from frame_metrics.io.numbers import strip_missing
from frame_metrics.io.times import is_date_like, parse_times
from frame_metrics.planning.times import UTC_OFFSET_PATTERN

_HAS_PREDICTION = "frame_metrics has prediction"
_ROW_COUNT = "frame_metrics row count"
_ACTUALS_SUFFIX = " in the actuals"
_TIME_DETECTION_ROWS = 100


def join_actuals(
    predictions: PolarsFrame,
    actuals: PolarsFrame,
    join_keys: Sequence[str],
    *,
    model_column: str | None,
    cutoff_column: str | None,
    date_format: str | None,
    repeats_keys: bool = False,
    keeps_unmatched_actuals: bool = True,
) -> PolarsFrame:
    """Full-join the frames on `join_keys`, so that an unmatched row counts as missing.

    A column that is in both frames is coalesced. The keys must be unique in `actuals`, and
    unique per model and cutoff in `predictions` unless `repeats_keys`, as quantiles do.
    """
    actuals_schema = actuals.collect_schema()
    shared_columns = [name for name in predictions.collect_schema() if name in actuals_schema]
    frames = [predictions.lazy(), actuals.lazy()]
    for name in join_keys:
        frames = _normalize_time_key(frames, name, date_format)
    left, right = (frame.lazy() for frame in unify_key_types(frames, shared_columns))

    prediction_keys = [*join_keys, *filter(None, (model_column, cutoff_column))]
    if not repeats_keys:
        _validate_unique_keys(left, prediction_keys, "predictions")
    _validate_unique_keys(right, join_keys, "actuals")
    _validate_overlap(left, right, join_keys)

    joined = left.with_columns(pl.lit(True).alias(_HAS_PREDICTION)).join(
        right,
        on=list(join_keys),
        how="full" if keeps_unmatched_actuals else "left",
        suffix=_ACTUALS_SUFFIX,
        nulls_equal=True,
        coalesce=False,
        maintain_order="left_right",
    )
    coalesced = {
        name: pl.coalesce(select_column(name), select_column(name + _ACTUALS_SUFFIX))
        for name in shared_columns
    }
    if model_column is not None:
        # An unmatched actual is assigned to one model; the pivot makes it missing for all.
        models = select_column(model_column)
        first_model = left.select(models.min()).collect().item()
        coalesced[model_column] = (
            pl.when(pl.col(_HAS_PREDICTION)).then(models).otherwise(pl.lit(first_model))
        )
    temporary_columns = [_HAS_PREDICTION, *(name + _ACTUALS_SUFFIX for name in shared_columns)]
    joined = joined.with_columns(**coalesced).drop(pl.selectors.by_name(temporary_columns))
    return joined.collect() if isinstance(predictions, pl.DataFrame) else joined


def _validate_unique_keys(frame: pl.LazyFrame, keys: Sequence[str], description: str) -> None:
    counts = frame.group_by(map(select_column, keys)).len(_ROW_COUNT)
    duplicates = counts.filter(pl.col(_ROW_COUNT) > 1).drop(_ROW_COUNT).collect()
    if not duplicates.is_empty():
        first_duplicate = duplicates.sort(keys).row(0, named=True)
        key = ", ".join(f"{name}={value}" for name, value in first_duplicate.items())
        raise ValueError(
            f"the {description} have the duplicate key {key}; set --on to columns that identify "
            "a row"
        )


def _validate_overlap(
    predictions: pl.LazyFrame, actuals: pl.LazyFrame, keys: Sequence[str]
) -> None:
    def format_first_key(frame: pl.LazyFrame) -> str:
        values = frame.select(map(select_column, keys)).head(1).collect().row(0)
        return ", ".join(map(str, values))

    matches = predictions.join(actuals, on=list(keys), how="semi", nulls_equal=True)
    if matches.head(1).collect().is_empty():
        raise ValueError(
            f"no prediction matches an actual by --on {','.join(keys)}; the first keys are "
            f"({format_first_key(predictions)}) and ({format_first_key(actuals)}); use the same "
            "format in both files"
        )


def _normalize_time_key(
    frames: list[pl.LazyFrame], name: str, date_format: str | None
) -> list[pl.LazyFrame]:
    """If key `name` holds times, rewrite it so that equal instants have equal text.

    `frames` is the predictions and the actuals. The text of the predictions takes precedence.
    """
    left_dtype, right_dtype = (frame.collect_schema()[name] for frame in frames)
    if left_dtype == right_dtype and left_dtype != pl.String:
        return frames
    is_temporal = left_dtype.is_temporal() or right_dtype.is_temporal()
    text = select_column(name).cast(pl.String)
    if not is_temporal and not _starts_with_dates(frames, text):
        return frames
    left_texts, right_texts = (
        frame.select(text).unique().collect().to_series().sort() for frame in frames
    )
    if not is_temporal and left_texts.equals(right_texts):
        return frames

    texts = pl.concat([left_texts, right_texts]).drop_nulls().unique(maintain_order=True)
    has_offset = texts.str.contains(UTC_OFFSET_PATTERN)
    matches_as_text = texts.str.replace_all(r"\d", "0").n_unique() == 1
    is_parsed_later = is_temporal and not date_format  # by unify_key_types
    if not has_offset.any() and (matches_as_text or is_parsed_later):
        return frames

    instants = parse_times(texts.to_list(), name, date_format, to_utc=True)
    if date_format:  # the format may apply to only one of the files
        unparsed_texts = texts.set(instants.is_not_null(), "")
        instants = instants.fill_null(
            parse_times(unparsed_texts.to_list(), name, None, to_utc=True)
        )
    times = pl.DataFrame({"text": texts, "instant": instants, "has_offset": has_offset})
    times = times.drop_nulls()
    examples = times.unique("has_offset", keep="first").sort("has_offset")["text"]
    if len(examples) > 1:
        raise ValueError(
            f"--on column {name!r} mixes times with a UTC offset ({examples[1]}) and without "
            f"({examples[0]}); write all of them with an offset, or none"
        )
    canonical_texts = times.select(pl.col("text").first().over("instant")).to_series()
    return [frame.with_columns(text.replace(times["text"], canonical_texts)) for frame in frames]


def _starts_with_dates(frames: Sequence[pl.LazyFrame], text: pl.Expr) -> bool:
    """Return whether the leading values of `text` are all dates, and not all plain digits."""
    samples = pl.concat(
        frame.select(strip_missing(text)).head(_TIME_DETECTION_ROWS) for frame in frames
    )
    values = samples.collect().to_series().drop_nulls().to_list()
    return all(map(is_date_like, values)) and not all(map(str.isdigit, values))
