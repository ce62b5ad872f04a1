"""Compiles formulas to self-contained Polars expressions, whose context defines the segments.

A Polars expression cannot name a subexpression, and Polars often recomputes a repeated one. To
stage one, a segment's rows are packed into a list of structs, with a field for each staged
subexpression. That prevents streaming, so it is used only for a formula that cannot stream anyway,
or that is too large to write out as a tree.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache

import polars as pl

from frame_metrics.engines.expression.lowering import Lowering, unwrap_indicator
from frame_metrics.engines.expression.polars_dialect import POLARS_DIALECT
from frame_metrics.engines.expression.rewrites.null_masks import apply_null_masks
from frame_metrics.engines.expression.rewrites.primitives import rewrite_primitives
from frame_metrics.engines.expression.rewrites.rolling_guards import add_rolling_guards
from frame_metrics.engines.expression.staging import (
    Stages,
    get_translated_args,
    plan_stages,
    validate_stage_count,
)
from frame_metrics.formula.graph import Formula, walk_nodes
from frame_metrics.formula.operations import REDUCTIONS, WINDOWS, Op
from frame_metrics.formula.roles import make_column_node

type PolarsLowering = Lowering[pl.Expr, pl.Expr]

# Polars' planning time grows faster than the number of stages; 50 take about two seconds.
MAX_STAGES = 50

# The approximate cost of an operation, in passes over a column. The default is 1.
_OPERATION_COSTS = frozendict(
    {
        **dict.fromkeys([Op.PRESENT, Op.AND, Op.NOT], 0),
        **dict.fromkeys([Op.WHERE, Op.MASKED], 2),
        **dict.fromkeys([Op.LOG, Op.EXP], 6),
        **dict.fromkeys([Op.POW, Op.LOG1P, Op.ARCTAN, *WINDOWS], 8),
        Op.QUANTILE: 10,
        **dict.fromkeys([Op.AVERAGE_RANK, Op.RUNNING_SUM], 100),
    }
)
# The approximate cost of a stage, in the same unit.
_STAGE_COST = 50

# A formula is too large to write out if it is deeper than `_MAX_INLINE_DEPTH`, which keeps
# `Lowering` within Python's recursion limit, or if its tree has both more than `_MAX_INLINE_SIZE`
# nodes and more than `_MAX_EXPANSION` times its distinct nodes.
_MAX_INLINE_DEPTH = 100
_MAX_INLINE_SIZE = 10_000
_MAX_EXPANSION = 20

# The time and the series keys are passed through the stages like columns, under these names.
_TIME_KEY = make_column_node(("key", "time"))


def to_polars_expressions(
    formulas: Sequence[Formula],
    columns: Mapping[Formula, pl.Expr],
    series: Sequence[pl.Expr] = (),
    time: pl.Expr | None = None,
) -> list[pl.Expr]:
    """Compile each bound formula to an expression, in which null means undefined.

    Args:
        formulas: Aggregate or row expressions, in primitives.
        columns: A float64 expression for each column node that `formulas` read.
        series: The keys that partition the time windows within a segment.
        time: The order of the time windows. The default is the row order.

    Raises:
        ValueError: A formula needs more than `MAX_STAGES` stages.
    """
    keys = {make_column_node(("key", index)): key for index, key in enumerate(series)}
    if time is not None:
        # The multiplication raises for a time that is text, which would sort alphabetically.
        keys[_TIME_KEY] = pl.when((time.to_physical() * 1).is_not_null()).then(time)
    key_nodes = list(keys)
    lowering = _create_lowering({**columns, **keys}, key_nodes)
    expressions = []
    for formula in formulas:
        native, stages = _rewrite_formula(formula, bool(series))
        expression = (
            _lower_in_stages(native, stages, lowering, key_nodes) if stages else lowering(native)
        )
        # The mean of a condition is never NaN, and a bare aggregate keeps an eager `group_by` on
        # Polars' fast path.
        is_fraction = native.op is Op.MEAN and unwrap_indicator(native.term) is not None
        expressions.append(expression if is_fraction else POLARS_DIALECT.nan_to_null(expression))
    return expressions


@lru_cache(maxsize=512)
def _rewrite_formula(formula: Formula, has_series: bool) -> tuple[Formula, Stages]:
    """Return `formula` in Polars' native operations, and the stages that it needs."""
    [native] = rewrite_primitives((formula,), POLARS_DIALECT.native_aggregates, not has_series)
    [native] = apply_null_masks(add_rolling_guards(native))
    if native.per_row:
        return native, []
    if _is_too_large_to_inline(native):
        stages = plan_stages([native], _is_worth_staging, max_depth=_MAX_INLINE_DEPTH)
    elif _can_stream(native):
        stages = []
    else:
        stages = plan_stages([native], _is_worth_staging, get_cost=_get_operation_cost)
    validate_stage_count(stages, MAX_STAGES, "a Polars expression")
    return native, stages


def _is_worth_staging(use_count: int, cost: int) -> bool:
    return (use_count - 1) * cost >= _STAGE_COST


def _get_operation_cost(node: Formula) -> int:
    reads_rows = node.per_row or node.op in REDUCTIONS
    return _OPERATION_COSTS.get(node.op, 1) if reads_rows else 0


def _is_too_large_to_inline(formula: Formula) -> bool:
    if formula.depth > _MAX_INLINE_DEPTH:
        return True
    tree_sizes: dict[Formula, int] = {}
    for node in walk_nodes([formula]):
        tree_sizes[node] = 1 + sum(tree_sizes[arg] for arg in get_translated_args(node))
    return tree_sizes[formula] > max(_MAX_INLINE_SIZE, _MAX_EXPANSION * len(tree_sizes))


def _can_stream(aggregate: Formula) -> bool:
    """Return whether `aggregate` needs one pass over the rows, with no window or quantile."""
    if aggregate.nesting_depth > 1:
        return False
    return not any(node.op is Op.QUANTILE for node in walk_nodes([aggregate]))


def _create_lowering(
    inputs: Mapping[Formula, pl.Expr], key_nodes: Sequence[Formula]
) -> PolarsLowering:
    def lower_window(window: Formula) -> pl.Expr:
        series = [inputs[key] for key in key_nodes if key is not _TIME_KEY]
        args = [lowering.lower_row_operand(arg) for arg in window.args]
        return POLARS_DIALECT.build_window(window, args, [], series, inputs.get(_TIME_KEY))

    lowering = Lowering(POLARS_DIALECT, inputs, lower_window)
    return lowering


def _lower_in_stages(
    aggregate: Formula, stages: Stages, lowering: PolarsLowering, key_nodes: Sequence[Formula]
) -> pl.Expr:
    """Compute `aggregate` on a list of structs, which each stage replaces by a new one."""
    rows: pl.Expr | None = None
    staged: set[Formula] = set()
    for stage in stages:
        staged.update(stage)
        # The fields are the columns and the staged nodes that the rest of the formula reads.
        remaining = walk_nodes([aggregate], stop=staged.__contains__)
        fields = [node for node in remaining if node in staged or node.op is Op.COLUMN]
        if any(node.op in WINDOWS and node not in staged for node in remaining):
            fields += key_nodes
        if not any(node.per_row for node in fields):
            # A per-row field makes Polars broadcast the aggregates, so the row count is kept.
            fields.insert(0, next(node for node in lowering.expressions if node.per_row))

        struct = pl.struct(lowering(node).alias(f"f{index}") for index, node in enumerate(fields))
        rows = struct.implode() if rows is None else rows.list.eval(struct)
        inputs = {node: _read_field(index, node) for index, node in enumerate(fields)}
        lowering = _create_lowering(inputs, key_nodes)
        lowering.staged = staged.intersection(fields)
    assert rows is not None
    return rows.list.agg(pl.when(pl.element().len() > 0).then(lowering(aggregate)))


def _read_field(index: int, node: Formula) -> pl.Expr:
    values = pl.element().struct.field(f"f{index}")
    return values if node.per_row else values.first()
