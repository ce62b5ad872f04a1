"""`==` on a formula builds a condition, so no cache key or container may compare formulas."""

import ast
from pathlib import Path

import polars as pl
import pytest

import frame_metrics as fm
from frame_metrics.formula import Formula, actual, column
from frame_metrics.formula.operations import Op
from frame_metrics.planning.semantics import Semantics
from tests.catalogue import create_sample_frame


def has_false_keyword(expression, name):
    """Return whether `expression` is a call with the argument `name=False`."""
    keywords = expression.keywords if isinstance(expression, ast.Call) else []
    return f"{name}=False" in map(ast.unparse, keywords)


def has_generated_equality(definition):
    """Return whether a class gets a field-by-field `__eq__` from `dataclass` or `NamedTuple`."""
    if any(getattr(statement, "name", None) == "__eq__" for statement in definition.body):
        return False
    if "NamedTuple" in map(ast.unparse, definition.bases):
        return True
    return any(
        "dataclass" in ast.unparse(decorator) and not has_false_keyword(decorator, "eq")
        for decorator in definition.decorator_list
    )


def compares_formulas(annotation):
    """Return whether `==` on this type compares formulas, other than as hashed keys."""
    if isinstance(annotation, ast.Name):
        return annotation.id in ("Formula", "Operand")
    if isinstance(annotation, ast.Subscript) and ast.unparse(annotation.value) in (
        "dict",
        "Mapping",
    ):
        return compares_formulas(annotation.slice.elts[1])
    return any(map(compares_formulas, ast.iter_child_nodes(annotation)))


def find_compared_formula_fields(source):
    """Return "Class.field" for each field of formulas that a generated `__eq__` compares."""
    names = []
    for definition in ast.walk(ast.parse(source)):
        if not isinstance(definition, ast.ClassDef) or not has_generated_equality(definition):
            continue
        for field in definition.body:
            if not isinstance(field, ast.AnnAssign) or has_false_keyword(field.value, "compare"):
                continue
            if compares_formulas(field.annotation):
                names.append(f"{definition.name}.{ast.unparse(field.target)}")
    return names


def test_formula_equality_builds_a_condition_with_no_truth_value():
    condition = actual == 0
    assert condition.op is Op.EQ
    with pytest.raises(TypeError, match="truth value"):
        bool(condition)


def test_find_compared_formula_fields_detects_unsafe_classes():
    source = """
@dataclass(frozen=True)
class CacheKey:
    margin: float | Formula
    ignored: Formula = field(compare=False)

class Pair(NamedTuple):
    terms: dict[str, tuple[Formula, ...]]
    values: Mapping[Formula, float]

@dataclass(eq=False)
class Safe:
    term: Formula
"""
    assert find_compared_formula_fields(source) == ["CacheKey.margin", "Pair.terms"]


def test_package_has_no_class_that_compares_formula_fields():
    fields = []
    for path in Path(fm.__file__).parent.rglob("*.py"):
        source = path.read_text("utf-8")
        if "Formula" in source:
            fields += find_compared_formula_fields(source)
    assert fields == [], "declare these classes with @dataclass(frozen=True, eq=False)"


def test_semantics_compares_required_columns_by_role():
    semantics = Semantics(also_required=(column("a"),))
    assert semantics == Semantics(also_required=(column("a"),))
    assert hash(semantics) == hash(Semantics(also_required=(column("a"),)))
    assert semantics != Semantics(also_required=(column("b"),))


def test_repeated_queries_never_evaluate_a_formula_as_a_boolean(monkeypatch):
    # The calls are recorded, so that a TypeError that the package catches is detected too.
    evaluated = []
    monkeypatch.setattr(Formula, "__bool__", lambda formula: bool(evaluated.append(formula)))
    frame = create_sample_frame(0).with_columns(other=pl.col("p") + 1)
    metrics = ["a20", "r2", "medae"]
    for _ in range(2):
        frame.regmetrics.evaluate("y", ["p", "other"], metrics=metrics, by="k", weight="w", ci=0.9)
        frame.regmetrics.compare("y", "p", baseline="other", metrics=metrics)
        frame.regmetrics.mase("y", "p", series="k", order_by="t")
        frame.regmetrics.report("y", "p", segments="k", checks="a20>=0.1")
        frame.lazy().regmetrics.evaluate("y", "p", metrics=metrics, weight="w").collect()
        frame.select(pl.col("y").regmetrics.evaluate("p", metrics=metrics, weight="w"))
    assert not evaluated
