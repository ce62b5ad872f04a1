"""The signatures and docstrings of the accessors' methods."""

import inspect
import pydoc

import pandas as pd
import polars as pl
import pytest

import frame_metrics as fm
from frame_metrics.api.documentation import PARAMETER_DESCRIPTIONS
from frame_metrics.api.methods import expand_options
from frame_metrics.metrics.registry import definitions
from tests.generate.api_reference import parse_docstring

FRAME = pd.DataFrame({"y": [1.0], "p": [2.0]})
ACCESSORS = {
    "frame": FRAME.regmetrics,
    "series": FRAME["y"].regmetrics,
    "expression": pl.col("y").regmetrics,
}


def get_public_methods(accessor):
    return {
        name: getattr(accessor, name)
        for name, _ in inspect.getmembers(type(accessor), inspect.isfunction)
        if not name.startswith("_")
    }


def get_documented_parameters(method):
    return parse_docstring(method).parameters


def test_metric_method_has_explicit_signature():
    names = list(inspect.signature(FRAME.regmetrics.within).parameters)
    assert names[:3] == ["actual", "predicted", "tolerance"]
    assert "weight" in names


def test_metric_method_starts_with_docstring_of_metric():
    assert FRAME.regmetrics.within.__doc__.startswith(fm.metrics.within.description)


def test_metric_function_documents_its_options_and_common_options():
    parameters = list(get_documented_parameters(fm.metrics.mase))
    assert parameters == list(inspect.signature(FRAME.regmetrics.mase).parameters)
    assert "lag of the naive" in pydoc.render_doc(fm.metrics.mase, renderer=pydoc.plaintext)


def test_metric_method_lists_own_options_first_for_unknown_option():
    with pytest.raises(TypeError, match="known: 'relative_to', 'tolerance'"):
        FRAME.regmetrics.within("y", "p", z=1)


def test_catalog_has_metadata_of_metric():
    row = fm.catalog().filter(name="a20").select("direction", "best", "range").row(0)
    assert row == ("higher", 1, [0, 1])


@pytest.mark.parametrize("accessor", ACCESSORS.values(), ids=ACCESSORS)
def test_metric_method_documents_every_parameter(accessor):
    for definition in definitions.values():
        method = getattr(accessor, definition.name)
        assert list(get_documented_parameters(method)) == list(inspect.signature(method).parameters)


def test_frame_and_plot_methods_document_every_parameter():
    for accessor in (FRAME.regmetrics, FRAME.regmetrics.plot):
        for method in get_public_methods(accessor).values():
            parameters = inspect.signature(method).parameters
            assert list(get_documented_parameters(method)) == list(parameters), method


def test_parameter_descriptions_are_all_used():
    used_descriptions = {
        description
        for accessor in (*ACCESSORS.values(), FRAME.regmetrics.plot)
        for method in [*get_public_methods(accessor).values(), fm.metrics.mase]
        for description in get_documented_parameters(method).values()
    }
    unused = [key for key, text in PARAMETER_DESCRIPTIONS.items() if text not in used_descriptions]
    assert unused == []


def test_metric_method_uses_description_for_its_own_metric():
    assert "relative" in get_documented_parameters(FRAME.regmetrics.within)["tolerance"]
    assert "absolute" in get_documented_parameters(FRAME.regmetrics.within_absolute)["tolerance"]


@pytest.mark.parametrize(
    "method", [FRAME.regmetrics.mase, FRAME.regmetrics.report, fm.metrics.mase]
)
def test_help_shows_no_object_address(method):
    text = pydoc.render_doc(method, renderer=pydoc.plaintext)
    assert "lambda" not in text
    assert " at 0x" not in text


def test_expand_options_does_not_evaluate_annotations():
    evaluated = []

    @expand_options({"weight": None})
    def method(self, actual: evaluated.append("actual"), **options):
        """A method."""

    assert list(inspect.signature(method).parameters) == ["self", "actual", "weight"]
    assert evaluated == []
