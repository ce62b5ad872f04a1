"""Regression and forecast metrics as column expressions. The import registers `.regmetrics`."""

from frame_metrics import formula, metrics, options
from frame_metrics.api.aggfunc import make_aggfunc
from frame_metrics.api.arrays import evaluate
from frame_metrics.api.rankings import rank_models, rank_scores
from frame_metrics.api.registration import register_accessors as _register_accessors
from frame_metrics.api.registration import regmetrics
from frame_metrics.api.scorers import scorer, scorers
from frame_metrics.formula.graph import Formula
from frame_metrics.metrics.catalog import catalog
from frame_metrics.metrics.registry import Metric, metric
from frame_metrics.planning.computed_keys import bins, horizon, period
lazy from frame_metrics.api.history import History, HistoryWarning
lazy from frame_metrics.api.report import Report, read_report
lazy from frame_metrics.checks.check import Check, ChecksFailedError
lazy from frame_metrics.rendering.latex import Latex

__all__ = [
    "Check",
    "ChecksFailedError",
    "Formula",
    "History",
    "HistoryWarning",
    "Latex",
    "Metric",
    "Report",
    "bins",
    "catalog",
    "evaluate",
    "formula",
    "horizon",
    "make_aggfunc",
    "metric",
    "metrics",
    "options",
    "period",
    "rank_models",
    "rank_scores",
    "read_report",
    "regmetrics",
    "scorer",
    "scorers",
]

_register_accessors()
