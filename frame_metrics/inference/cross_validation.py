"""Cross-validation folds as clusters: the Nadeau-Bengio correction, and a check of `cluster`."""

from collections.abc import Hashable, Sequence

import numpy as np

from frame_metrics.backends.base import Backend
from frame_metrics.engines import Array
from frame_metrics.errors import format_value
from frame_metrics.formula.graph import ONE, is_present, make_node
from frame_metrics.formula.operations import Op
from frame_metrics.formula.roles import ACTUAL
from frame_metrics.inference.aggregation import (
    compute_aggregates,
    count_by_group,
    group_rows,
    sum_by_group,
)
from frame_metrics.inference.confidence import Dependence
from frame_metrics.inference.jackknife import CellTable
from frame_metrics.inference.repeat_detection import detect_repeats
from frame_metrics.planning.column_names import to_list
from frame_metrics.planning.query import QuerySpec

# Sums of the same values in a different order agree within this relative tolerance.
_SUM_TOLERANCE = 1e-11
# Actuals whose variance is below this multiple of their squared mean count as constant.
_CONSTANT_TOLERANCE = 1e-9


def compute_nadeau_bengio_factor(
    backend: Backend,
    query: QuerySpec,
    keys: Sequence[Hashable],
    table: CellTable,
    fold_columns: Sequence[Hashable],
) -> Array:
    """Return each segment's variance multiplier for models with overlapping training sets.

    For J splits in total and k folds in each repeat, it is 1 + J / (k - 1) (Nadeau and Bengio).
    The last of `fold_columns` identifies the fold, and the others the repeat. With a single
    column, the repeats are detected from the actuals.
    """
    cells = table.cells
    split_counts = count_by_group(cells.cluster_segments)
    if len(fold_columns) == 1:
        repeat_counts, reuses_labels = detect_repeats(backend, query, keys, fold_columns[0])
        split_counts = np.where(reuses_labels, split_counts * repeat_counts, split_counts)
    else:
        repeats = group_rows(table.keys, len(cells), [*keys, *fold_columns[:-1]], query.engine)
        repeat_counts = count_by_group(cells.get_segments(repeats))
    folds_per_repeat = split_counts / repeat_counts
    return np.asarray(
        np.where(folds_per_repeat > 1, 1 + split_counts / (folds_per_repeat - 1), np.inf)
    )


def reject_repeats_as_clusters(backend: Backend, query: QuerySpec, dependence: Dependence) -> None:
    """Raise ValueError if crossed cluster columns are the splits of a repeated cross-validation.

    A column identifies repeats if the actuals have the same count, sum and sum of squares for
    each of its values.
    """
    columns = list(dependence.cluster_columns)
    is_panel = query.order_by is not None or to_list(query.series)
    if len(columns) < 2 or dependence.clusters_are_folds or is_panel:
        return
    power_sums = [make_node(Op.SUM, term, is_present(ACTUAL)) for term in (ONE, ACTUAL, ACTUAL**2)]
    clusters = compute_aggregates(backend, query.select_models([0]), columns, power_sums)
    for column in columns:
        groups = group_rows(clusters.keys, clusters.segment_count, [column], query.engine)
        sums = np.array([sum_by_group(values[0], groups) for values in clusters.values.values()])
        if groups.group_count > 1 and _has_repeated_actuals(sums):
            fold_columns = [column, *(name for name in columns if name != column)]
            raise ValueError(
                f"each value of {format_value(column)} has the same actuals, so the clusters are "
                "not independent; for repeated cross-validation, pass "
                f"folds={format_value(fold_columns)}"
            )


def _has_repeated_actuals(power_sums: Array) -> bool:
    """Whether all groups (columns) have equal power sums (rows) of non-constant actuals."""
    if not np.allclose(power_sums, power_sums[:, :1], rtol=_SUM_TOLERANCE, atol=0):
        return False
    count, total, sum_of_squares = power_sums[:, 0]
    return bool(count * sum_of_squares > total**2 * (1 + _CONSTANT_TOLERANCE))
