"""The defaults of the command's settings for a hubverse hub, and for quantiles and samples."""

from collections.abc import Mapping
from copy import replace
from pathlib import Path
from typing import Any

from frame_metrics.io import hub
from frame_metrics.io.loading import InputFiles

_ID_SETTINGS = {"quantile": "quantile_level", "sample": "sample_id"}
_DEFAULT_METRICS = {"quantile_level": "wis", "sample_id": "sample_crps"}
_TIME_SETTINGS = ("series", "order_by", "cutoff")
# The hubverse's standard names of task columns.
_TARGET_DATE_COLUMNS = ("target_end_date", "target_date")
_ORIGIN_DATE_COLUMNS = ("reference_date", "origin_date", "forecast_date")
_HORIZON_COLUMN = "horizon"


def resolve_forecast_settings(
    settings: Mapping[str, Any], files: InputFiles
) -> tuple[dict[str, Any], InputFiles]:
    """Return the settings and the files, with what a hub's layout says for each unset option."""
    resolved = dict(settings)
    resolved["forecast_unit"] = [
        name for entry in settings["forecast_unit"] for name in entry.split(",")
    ]
    if layout := _find_hub(settings, files):
        defaults = _build_hub_defaults(layout, settings)
        resolved |= {name: value for name, value in defaults.items() if not resolved[name]}
        files = files._replace(
            predictions=layout.model_output,
            actuals=layout.target_data,
            join_keys=files.join_keys or layout.join_keys,
            # A hub has no rows of totals, and its output type "mean" would look like one.
            options=replace(files.options, total_rows=files.options.total_rows or "keep"),
            hub=layout,
        )
    elif resolved["forecast_unit"]:
        # The join gives an actual without a forecast a row, in which only these keys are set.
        resolved["forecast_unit"] = list(
            dict.fromkeys([*resolved["forecast_unit"], *files.join_keys])
        )
    return resolved, files


def get_distribution_metric(settings: Mapping[str, Any]) -> str | None:
    """Return the default metric for a row per quantile or sample, and None for other input."""
    return next((metric for name, metric in _DEFAULT_METRICS.items() if settings[name]), None)


def _find_hub(settings: Mapping[str, Any], files: InputFiles) -> hub.Hub | None:
    output_type = settings["output_type"] or _infer_output_type(settings)
    if output_type is None:
        return None
    layout = hub.find_hub(output_type, files.predictions, files.actuals, files.options)
    if layout is None and settings["output_type"]:
        raise ValueError(
            f"--output-type {output_type} requires CSV, Parquet or Arrow files with the column "
            f"{hub.TYPE_COLUMN}; pass a hub's {hub.MODEL_DIRECTORY} directory, or omit it"
        )
    if layout is not None and not settings["actual"] and layout.actual_column is None:
        raise ValueError(
            "a hub's model output has no actuals; pass its target data as --actuals, and its "
            "column as --actual unless that is oracle_value or observation"
        )
    return layout


def _infer_output_type(settings: Mapping[str, Any]) -> str | None:
    for output_type, name in _ID_SETTINGS.items():
        if settings[name] == hub.ID_COLUMN:
            return output_type
    is_hub_path = any(hub.MODEL_DIRECTORY in Path(path).parts for path in settings["inputs"])
    return "quantile" if is_hub_path and not settings["predicted"] else None


def _build_hub_defaults(layout: hub.Hub, settings: Mapping[str, Any]) -> dict[str, object]:
    tasks = list(layout.task_columns)
    defaults: dict[str, object] = {
        "actual": layout.actual_column,
        "predicted": [hub.VALUE_COLUMN],
        "model": hub.MODEL_COLUMN,
    }
    if layout.output_type in _ID_SETTINGS:
        defaults |= {_ID_SETTINGS[layout.output_type]: hub.ID_COLUMN, "forecast_unit": tasks}
    if any(settings[name] for name in _TIME_SETTINGS):
        return defaults
    # Without the time structure, intervals would treat the forecasts as independent.
    target_date = next((name for name in _TARGET_DATE_COLUMNS if name in tasks), None)
    origin_date = next((name for name in _ORIGIN_DATE_COLUMNS if name in tasks), None)
    if target_date is None or origin_date is None:
        time = target_date or origin_date
        return defaults | {"series": [name for name in tasks if name != time], "order_by": time}
    series = [name for name in tasks if name not in (target_date, origin_date, _HORIZON_COLUMN)]
    return defaults | {"series": series, "order_by": target_date, "cutoff": origin_date}
