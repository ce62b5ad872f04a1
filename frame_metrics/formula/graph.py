"""The expression graph: its immutable node, node constructors and traversals.

Nodes are interned (hash-consed): formulas with equal structure are the same object. Metrics
therefore share their common subexpressions, and `is` tests structural equality.

`==` does not compare formulas: it builds a condition, as in `actual == 0`. A formula, or a tuple
of formulas, is safe as a key of a dict, set or cache, because its hash is its identity. These
call `==` and raise TypeError:

- `in`, `index`, `count` and `remove` on a list or tuple of formulas
- comparing tuples or dataclasses that contain formulas; declare a dataclass with `eq=False`
- a `WeakKeyDictionary` keyed by formulas

Traversals are iterative and visit a shared node once, so they take linear time at any depth.
"""

import math
import operator
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import reduce
from numbers import Real
from typing import Any
from weakref import WeakValueDictionary

from frame_metrics.errors import format_value, truncate_text
from frame_metrics.formula.operations import CONDITIONS, Op, OpKind

# Written out in full, a formula that reuses subexpressions can be exponentially long.
_MAX_REPR_LENGTH = 1000

type Operand = Formula | float
# A node's operation, the indices of its arguments among the earlier nodes, and its value.
type _FlatNode = tuple[Op, list[int], Hashable]


class _Argument:
    """A descriptor that returns a node's argument by its name in `Op.arguments`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, formula: Formula, owner: type) -> Formula:
        if formula is None:
            return self
        if self._name not in formula.op.arguments:
            raise AttributeError(f"operation '{formula.op}' has no argument {self._name!r}")
        return formula.args[formula.op.arguments.index(self._name)]


class Formula:
    """A row expression such as `abs(error)`, or an aggregate expression such as `mean(error)`.

    Attributes:
        op: The operation at the root.
        args: Its arguments. Each is also available by its name in `op.arguments`.
        value: The operation's parameter, such as a constant's number, or None.
        per_row: Whether the formula has one value per row, rather than one per segment.
        depth: The number of operations on the longest path to a leaf.
        nesting_depth: The largest number of reductions and windows on a path to a leaf.
    """

    __slots__ = ("__weakref__", "args", "depth", "nesting_depth", "op", "per_row", "value")
    __array_ufunc__ = None  # Makes `np.float64(2) * formula` call `__rmul__`.

    op: Op
    args: tuple[Formula, ...]
    value: Any
    per_row: bool
    depth: int
    nesting_depth: int

    left = _Argument()
    right = _Argument()
    term = _Argument()
    other = _Argument()
    test = _Argument()
    then = _Argument()
    otherwise = _Argument()
    row_filter = _Argument()
    weight = _Argument()
    level = _Argument()
    order = _Argument()

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"cannot set {name!r}: a Formula is immutable")

    def __reduce__(self) -> tuple[Callable[[list[_FlatNode]], Formula], tuple[list[_FlatNode]]]:
        """Pickle as a flat list, because pickle recurses once per level of nested arguments."""
        nodes = walk_nodes([self])
        indices = {node: index for index, node in enumerate(nodes)}
        flat_nodes = [(node.op, [indices[arg] for arg in node.args], node.value) for node in nodes]
        return _unflatten_formula, (flat_nodes,)

    def __repr__(self) -> str:
        texts: dict[Formula, str] = {}
        for node in walk_nodes([self]):
            parts = [texts[arg] for arg in node.args]
            if node.value is not None:
                parts.append(repr(node.value))
            text = parts[0] if node.op is Op.CONSTANT else f"{node.op}({', '.join(parts)})"
            texts[node] = truncate_text(text, _MAX_REPR_LENGTH)
        return texts[self]

    def __bool__(self) -> bool:
        raise TypeError(
            "a formula has no truth value; use where() instead of `if`, "
            "and &, | and ~ instead of `and`, `or` and `not`"
        )

    __hash__ = object.__hash__

    def __add__(self, other: Operand) -> Formula:
        return apply_operation(Op.ADD, self, other)

    def __radd__(self, other: Operand) -> Formula:
        return apply_operation(Op.ADD, other, self)

    def __sub__(self, other: Operand) -> Formula:
        return apply_operation(Op.SUB, self, other)

    def __rsub__(self, other: Operand) -> Formula:
        return apply_operation(Op.SUB, other, self)

    def __mul__(self, other: Operand) -> Formula:
        return apply_operation(Op.MUL, self, other)

    def __rmul__(self, other: Operand) -> Formula:
        return apply_operation(Op.MUL, other, self)

    def __truediv__(self, other: Operand) -> Formula:
        return _make_division(self, to_numeric(other))

    def __rtruediv__(self, other: Operand) -> Formula:
        return _make_division(to_numeric(other), self)

    def __pow__(self, other: Operand) -> Formula:
        # A product or a square root is much faster than a general power.
        if not isinstance(other, Formula):
            if other == 2:
                return self * self
            if other == 0.5:
                return apply_operation(Op.SQRT, self)
            if other == -0.5:
                # sqrt(-0.0) is -0.0, whose reciprocal would be -inf without abs().
                return apply_operation(Op.DIV, 1, abs(apply_operation(Op.SQRT, self)))
        return apply_operation(Op.POW, self, other)

    def __rpow__(self, other: Operand) -> Formula:
        return apply_operation(Op.POW, other, self)

    def __neg__(self) -> Formula:
        return -1 * self

    def __abs__(self) -> Formula:
        return apply_operation(Op.ABS, self)

    def __lt__(self, other: Operand) -> Formula:
        return apply_operation(Op.LT, self, other)

    def __le__(self, other: Operand) -> Formula:
        return apply_operation(Op.LE, self, other)

    def __gt__(self, other: Operand) -> Formula:
        return apply_operation(Op.LT, other, self)

    def __ge__(self, other: Operand) -> Formula:
        return apply_operation(Op.LE, other, self)

    def __eq__(self, other: Operand) -> Formula:  # type: ignore[override]
        return apply_operation(Op.EQ, self, other)

    def __ne__(self, other: Operand) -> Formula:  # type: ignore[override]
        return ~(self == other)

    def __and__(self, other: Formula) -> Formula:
        return make_node(Op.AND, require_condition(self), require_condition(other))

    def __or__(self, other: Formula) -> Formula:
        return make_node(Op.OR, require_condition(self), require_condition(other))

    def __invert__(self) -> Formula:
        return make_node(Op.NOT, require_condition(self))


_intern_table: WeakValueDictionary[Hashable, Formula] = WeakValueDictionary()
_intern_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    # A child process must not inherit the lock while another thread holds it.
    os.register_at_fork(
        before=_intern_lock.acquire,
        after_in_parent=_intern_lock.release,
        after_in_child=_intern_lock.release,
    )


def make_node(op: Op, *args: Formula, value: Hashable = None) -> Formula:
    """Return the unique node with this operation, arguments and value."""
    value_key: Hashable
    if op is Op.CONSTANT:
        value_key = repr(value)  # As text, 0.0 differs from -0.0 and NaN equals NaN.
    elif op is Op.COLUMN:
        value_key = value  # As in `Binding`, "p" and np.str_("p") name the same column.
    else:
        value_key = (type(value), value)
    key = (op, *map(id, args), value_key)
    with _intern_lock:
        node = _intern_table.get(key)
        if node is None:
            node = _intern_table[key] = _allocate_node(op, args, value)
    return node


def _allocate_node(op: Op, args: tuple[Formula, ...], value: Hashable) -> Formula:
    if not isinstance(op, Op) or len(args) != len(op.arguments):
        raise TypeError(f"there is no operation {op!r} with {len(args)} arguments")
    per_row = op.kind is OpKind.COLUMN
    depth = 0
    nesting_depth = 0
    for arg in args:
        per_row = per_row or arg.per_row
        depth = max(depth, arg.depth + 1)
        nesting_depth = max(nesting_depth, arg.nesting_depth)
    if op.kind is OpKind.REDUCTION or op.kind is OpKind.WINDOW:
        per_row = op.kind is OpKind.WINDOW
        nesting_depth += 1

    node = Formula()
    set_attribute = object.__setattr__
    set_attribute(node, "op", op)
    set_attribute(node, "args", args)
    set_attribute(node, "value", value)
    set_attribute(node, "per_row", per_row)
    set_attribute(node, "depth", depth)
    set_attribute(node, "nesting_depth", nesting_depth)
    return node


def _unflatten_formula(flat_nodes: Iterable[_FlatNode]) -> Formula:
    nodes: list[Formula] = []
    for op, indices, value in flat_nodes:
        nodes.append(make_node(op, *[nodes[index] for index in indices], value=value))
    return nodes[-1]


def to_numeric(operand: Operand) -> Formula:
    """Convert a number or a formula to a numeric formula. A condition becomes 1 or 0."""
    if isinstance(operand, Formula):
        return make_node(Op.NUMBER, operand) if operand.op in CONDITIONS else operand
    if not isinstance(operand, Real):
        raise TypeError(f"an operand must be a number or a formula, got {format_value(operand)}")
    return make_node(Op.CONSTANT, value=float(operand))


def require_condition(operand: Formula) -> Formula:
    """Return `operand`, or raise TypeError if it is not a condition."""
    if not isinstance(operand, Formula) or operand.op not in CONDITIONS:
        raise TypeError(f"expected a condition such as `actual > 0`, got {format_value(operand)}")
    return operand


def apply_operation(op: Op, *operands: Operand) -> Formula:
    """Return the node that applies `op` to `operands`, each converted to a numeric formula."""
    return make_node(op, *map(to_numeric, operands))


ZERO = to_numeric(0)
ONE = to_numeric(1)
UNDEFINED = to_numeric(math.nan)


def where(test: Formula, then: Operand, otherwise: Operand) -> Formula:
    """`then` where the condition `test` is true, and `otherwise` elsewhere."""
    return make_node(Op.WHERE, require_condition(test), to_numeric(then), to_numeric(otherwise))


def is_present(term: Formula) -> Formula:
    """Return the condition that `term` is neither null nor NaN."""
    return apply_operation(Op.PRESENT, term)


def split_conjunction(*conditions: Formula) -> list[Formula]:
    """Return the distinct operands of nested `&` operations, from left to right."""
    nodes = walk_nodes(conditions, stop=lambda node: node.op is not Op.AND)
    return [node for node in nodes if node.op is not Op.AND]


def all_of(conditions: Iterable[Formula]) -> Formula:
    """Return the conjunction of `conditions`, as a left-nested chain without duplicates."""
    return reduce(operator.and_, split_conjunction(*conditions))


def _make_division(numerator: Formula, denominator: Formula) -> Formula:
    """Divide as IEEE 754 does, except that an aggregate denominator of zero gives NaN."""
    quotient = apply_operation(Op.DIV, numerator, denominator)
    if denominator.per_row or (denominator.op is Op.CONSTANT and denominator.value != 0):
        return quotient
    return where(denominator == 0, UNDEFINED, quotient)


def is_guarded_division(node: Formula) -> bool:
    """Return whether `node` is `where(b == 0, UNDEFINED, a / b)`, as `/` builds for aggregates."""
    if node.op is not Op.WHERE or node.then is not UNDEFINED or node.otherwise.op is not Op.DIV:
        return False
    return node.test is (node.otherwise.right == 0)


def walk_nodes(
    roots: Iterable[Formula], stop: Callable[[Formula], bool] | None = None
) -> list[Formula]:
    """Return the distinct nodes in depth-first post-order, so each follows its arguments.

    A node for which `stop` returns true is included, but its arguments are not visited.
    """
    visited: dict[Formula, None] = {}
    stack: list[tuple[Formula | None, Iterator[Formula]]] = [(None, iter(roots))]
    while stack:
        parent, children = stack[-1]
        for child in children:
            if child in visited:
                continue
            if child.args and (stop is None or not stop(child)):
                stack.append((child, iter(child.args)))
                break
            visited[child] = None
        else:
            stack.pop()
            if parent is not None:
                visited[parent] = None
    return list(visited)


def rebuild_node(node: Formula, replacements: Mapping[Formula, Formula]) -> Formula:
    """Return `node` with each argument replaced by its entry in `replacements`."""
    args = [replacements[arg] for arg in node.args]
    if all(map(operator.is_, args, node.args, strict=True)):
        return node
    return make_node(node.op, *args, value=node.value)


def rewrite_nodes(roots: Iterable[Formula], rule: Callable[[Formula], Formula]) -> list[Formula]:
    """Rewrite formulas bottom-up. `rule` receives each node with its arguments rewritten."""
    roots = list(roots)
    rewritten: dict[Formula, Formula] = {}
    for node in walk_nodes(roots):
        rewritten[node] = rule(rebuild_node(node, rewritten))
    return [rewritten[root] for root in roots]


def substitute_nodes(
    roots: Iterable[Formula], replacements: Mapping[Formula, Formula]
) -> list[Formula]:
    """Replace subexpressions top-down. Nothing inside a replaced node is replaced."""
    roots = list(roots)
    rewritten = dict(replacements)
    for node in walk_nodes(roots, stop=replacements.__contains__):
        if node not in rewritten:
            rewritten[node] = rebuild_node(node, rewritten)
    return [rewritten[root] for root in roots]
