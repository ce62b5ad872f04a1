"""Distribution-free confidence bounds for a quantile: two order statistics of the rows."""

from collections.abc import Hashable, Mapping, Sequence

from frame_metrics.backends.base import Backend
from frame_metrics.backends.memory.backend import InMemoryBackend
from frame_metrics.engines import Array
from frame_metrics.formula.graph import Formula, make_node
from frame_metrics.formula.operations import Op
from frame_metrics.formula.roles import Role, make_role_node
from frame_metrics.inference.aggregation import compute_aggregates, group_rows
from frame_metrics.planning.outputs import ValueName
from frame_metrics.planning.quantiles import Quantile
from frame_metrics.planning.query import QuerySpec


def compute_quantile_bounds(
    backend: Backend,
    query: QuerySpec,
    keys: Sequence[Hashable],
    quantiles: Mapping[ValueName, Quantile],
    level: float,
    sample_sizes: Mapping[ValueName, Sequence[Array]] | None = None,
) -> dict[ValueName, tuple[Array, Array]]:
    """Return each quantile's lower and upper confidence bounds, by model and segment.

    `sample_sizes` holds the equivalent number of independent rows, by model and segment, and
    requires an in-memory backend. By default the rows are independent, and Kish's effective
    sample size is used.
    """
    if sample_sizes is None:
        size_formulas = {
            name: quantile.effective_sample_size for name, quantile in quantiles.items()
        }
    else:
        assert isinstance(backend, InMemoryBackend)
        backend, size_formulas = _add_size_columns(backend, query, keys, quantiles, sample_sizes)
    bounds = {
        name: quantile.build_confidence_bounds(size_formulas[name], level)
        for name, quantile in quantiles.items()
    }
    aggregates = [bound for pair in bounds.values() for bound in pair]
    values = compute_aggregates(backend, query, keys, aggregates).values
    return {name: (values[low], values[high]) for name, (low, high) in bounds.items()}


def _add_size_columns(
    backend: InMemoryBackend,
    query: QuerySpec,
    keys: Sequence[Hashable],
    quantiles: Mapping[ValueName, Quantile],
    sample_sizes: Mapping[ValueName, Sequence[Array]],
) -> tuple[InMemoryBackend, dict[ValueName, Formula]]:
    """Broadcast the sample sizes to columns, and return the aggregates that read them back."""
    frame = backend.frame
    segments = group_rows(frame.get_keys(keys), frame.row_count, keys, query.engine)
    columns = {}
    size_formulas = {}
    for index, (name, quantile) in enumerate(quantiles.items()):
        role = Role("attribute", f"frame_metrics sample size {index} of {{predicted}}")
        size_formulas[name] = make_node(Op.MAX, make_role_node(role), quantile.row_filter)
        for binding, sizes in zip(query.bindings, sample_sizes[name], strict=True):
            row_sizes = sizes[segments.group_codes]
            columns[binding.get_column(role)] = frame.adapter.create_series(row_sizes)
    return InMemoryBackend(frame.with_columns(columns)), size_formulas
