"""Generates the accessor method of each metric, and validates the arguments of accessor calls."""

import inspect
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from functools import wraps
from inspect import Parameter, Signature
from types import FunctionType
from typing import TYPE_CHECKING

from frame_metrics.api.documentation import (
    append_parameter_section,
    format_custom_options,
    format_parameters,
)
from frame_metrics.api.row_columns import ROW_FUNCTIONS, RowColumn
from frame_metrics.errors import format_unknown_name
from frame_metrics.formula import Formula
from frame_metrics.metrics import aliases, registry
from frame_metrics.metrics.registry import MetricDefinition

type _Method = Callable[..., object]


class Accessor:
    """Base class of the `.regmetrics` accessors.

    `add_generated_methods` adds public methods that delegate to the two hooks below, and copies
    their parameters after the first.
    """

    _score_metric: _Method  # (self, metric, *inputs, **options)
    _compute_row_column: _Method  # (self, row_column, *inputs)

    if not TYPE_CHECKING:  # otherwise a type checker would accept any attribute

        def __getattr__(self, name):
            if name.startswith("_"):  # probed by notebooks, copy and pickle
                raise AttributeError(name)
            public_names = [member for member in dir(self) if not member.startswith("_")]
            message = aliases.format_unknown_metric(name, public_names, "metric or method")
            raise AttributeError(message)


def validate_option_names(function_name: str, names: Iterable[str], known: Collection[str]) -> None:
    """Raise a TypeError for a name that is not in `known`, suggesting the intended option."""
    for name in names:
        if name in known:
            continue
        if name == "ci" and function_name in registry.definitions:
            raise TypeError(
                f"ci is not an option of {function_name}; "
                f'use evaluate(..., metrics="{function_name}", ci=0.95)'
            )
        if (equivalent := aliases.OPTION_ALIASES.get(name)) in known:
            raise TypeError(
                f"unknown option of {function_name}: {name!r}; did you mean {equivalent!r}?"
            )
        # The message lists only the first names, so a metric's own options come first.
        definition = registry.definitions.get(function_name)
        own_options = {} if definition is None else definition.parameters
        listed = sorted(known, key=lambda option: (option not in own_options, option))
        raise TypeError(format_unknown_name(f"option of {function_name}:", name, listed))


def validate_inputs(
    function_name: str, input_names: Sequence[str], positional_count: int, keywords: Container[str]
) -> None:
    """Raise a TypeError unless each of `input_names` is passed once, by position or keyword."""
    if positional_count > len(input_names):
        raise TypeError(
            f"{function_name} got {positional_count} positional arguments, but takes only "
            f"{' and '.join(input_names)}; pass options as keywords, and several models as a list"
        )
    for index, name in enumerate(input_names):
        is_positional = index < positional_count
        if is_positional == (name in keywords):
            problem = "was passed twice" if is_positional else "is missing"
            raise TypeError(
                f"{function_name} takes {' and '.join(input_names)}, then options as keywords; "
                f"{name} {problem}"
            )


def get_signature(function: _Method) -> Signature:
    """Return the signature of `function` without annotations, and without evaluating them.

    `inspect.signature` evaluates annotations in every `annotation_format`, which would resolve
    the lazy imports that they name.
    """
    unannotated = FunctionType(
        function.__code__,
        {},
        argdefs=function.__defaults__,
        closure=function.__closure__,
        kwdefaults=function.__kwdefaults__,
    )
    return inspect.signature(unannotated)


def _get_parameters(function: _Method, option_defaults: Mapping[str, object]) -> list[Parameter]:
    """Return the parameters of `function`, with `**options` replaced by `option_defaults`."""
    declared = [
        parameter
        for parameter in get_signature(function).parameters.values()
        if parameter.kind != Parameter.VAR_KEYWORD
    ]
    options = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=default)
        for name, default in option_defaults.items()
    ]
    return declared + options


def _get_input_names(parameters: Iterable[Parameter]) -> list[str]:
    return [parameter.name for parameter in parameters if parameter.kind != Parameter.KEYWORD_ONLY]


def expand_options[**Parameters, Result](
    option_defaults: Mapping[str, object], scope: str = ""
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Decorate a method so that its `**options` accepts exactly the keys of `option_defaults`.

    The options are added to its signature, and its docstring describes every parameter. `scope`
    selects overrides in `PARAMETER_DESCRIPTIONS`.
    """

    def decorate(method: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        self_parameter, *parameters = _get_parameters(method, option_defaults)
        names = [parameter.name for parameter in parameters]
        known_names = frozenset(names)
        input_names = _get_input_names(parameters)
        method.__qualname__ = method.__name__  # the interpreter's own TypeErrors show it

        @wraps(method)
        def validate_and_call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            validate_option_names(method.__name__, kwargs, known_names)
            validate_inputs(method.__name__, input_names, len(args) - 1, kwargs)
            return method(*args, **kwargs)

        validate_and_call.__signature__ = Signature([self_parameter, *parameters])  # type: ignore[attr-defined]
        entries = format_parameters(names, (method.__name__, scope))
        validate_and_call.__doc__ = append_parameter_section(method.__doc__, entries)
        return validate_and_call

    return decorate


def _format_metric_options(definition: MetricDefinition[...]) -> str:
    if definition.is_built_in:
        return format_parameters(definition.parameters, (definition.name,))
    return format_custom_options(definition.parameters)


def document_metric_functions(option_names: Iterable[str]) -> None:
    """Describe the parameters of each metric's call on arrays, also of metrics registered later."""
    input_entries = format_parameters(["actual", "predicted"], ("function", "series"))
    common_entries = format_parameters(option_names, ("series",))

    def document_function(definition: MetricDefinition[...]) -> None:
        entries = input_entries + _format_metric_options(definition) + common_entries
        definition.__doc__ = append_parameter_section(definition.description, entries)

    for definition in registry.definitions.values():
        document_function(definition)
    registry.registration_listeners.append(document_function)


class _MethodFactory:
    """Creates public methods that delegate to one hook of an accessor."""

    def __init__(self, hook: _Method, option_defaults: Mapping[str, object], scope: str) -> None:
        self._hook = hook
        self._self_parameter, _subject, *parameters = _get_parameters(hook, option_defaults)
        self._input_names = _get_input_names(parameters)
        self._inputs = parameters[: len(self._input_names)]
        self._common_options = parameters[len(self._input_names) :]
        self._shared_names = frozenset(parameter.name for parameter in parameters)
        self._input_entries = format_parameters(self._input_names, (scope,))
        self._common_entries = format_parameters(
            [option.name for option in self._common_options], (scope,)
        )

    def create_metric_method(
        self, definition: MetricDefinition[...], binds_options: bool
    ) -> _Method:
        """Create the method of a metric.

        If `binds_options` is true, the hook receives a `Metric` with its options set. Otherwise
        it receives `definition`, and the metric's options along with the common ones.
        """
        option_names = definition.parameters.keys()
        if reserved_names := self._shared_names & option_names:
            raise ValueError(
                f"{definition.name} cannot have an option named {min(reserved_names)}, because "
                "every metric has that parameter; rename the option"
            )
        return self._create_method(
            definition.name,
            definition.description,
            definition.parameters,
            _format_metric_options(definition),
            bind=definition if binds_options else lambda: definition,
            bound_names=frozenset(option_names if binds_options else ()),
        )

    def create_row_method(self, function: Callable[..., Formula]) -> _Method:
        """Create the method for one of `ROW_FUNCTIONS`."""
        name = function.__name__
        options = get_signature(function).parameters
        return self._create_method(
            name,
            function.__doc__,
            options,
            format_parameters(options, (name,)),
            bind=lambda **arguments: RowColumn(name, function(**arguments)),
            bound_names=frozenset(options),
        )

    def _create_method(
        self,
        name: str,
        docstring: str | None,
        options: Mapping[str, Parameter],
        option_entries: str,
        *,
        bind: Callable[..., object],
        bound_names: frozenset[str],
    ) -> _Method:
        """Create a method that calls `hook(self, bind(**bound_options), *inputs, **others)`."""
        hook = self._hook
        input_names = self._input_names
        known_names = self._shared_names | options.keys()

        def method(accessor: Accessor, *args: object, **kwargs: object) -> object:
            validate_option_names(name, kwargs, known_names)
            validate_inputs(name, input_names, len(args), kwargs)
            bound_options = {key: kwargs.pop(key) for key in kwargs.keys() & bound_names}
            return hook(accessor, bind(**bound_options), *args, **kwargs)

        keywords = [
            Parameter(option.name, Parameter.KEYWORD_ONLY, default=option.default)
            for option in options.values()
        ]
        method.__signature__ = Signature(  # type: ignore[attr-defined]
            [self._self_parameter, *self._inputs, *keywords, *self._common_options]
        )
        method.__name__ = name
        method.__qualname__ = f"regmetrics.{name}"
        method.__doc__ = append_parameter_section(
            docstring, self._input_entries + option_entries + self._common_entries
        )
        return method


def add_generated_methods(
    accessor_class: type[Accessor],
    metrics_class: type,
    option_defaults: Mapping[str, object],
    *,
    scope: str = "",
    binds_options: bool = True,
) -> None:
    """Add the row-column methods to `accessor_class`, and the metric methods to its base class.

    Metrics that are registered later are added too. Keeping them on the base `metrics_class`
    lets a custom metric be redefined, but not shadow a method of `accessor_class`.
    """
    row_factory = _MethodFactory(accessor_class._compute_row_column, {}, "single_model")
    for function in ROW_FUNCTIONS:
        setattr(accessor_class, function.__name__, row_factory.create_row_method(function))

    metric_factory = _MethodFactory(accessor_class._score_metric, option_defaults, scope)

    def add_metric_method(definition: MetricDefinition[...]) -> None:
        if definition.name in vars(accessor_class):
            raise ValueError(f"{definition.name!r} is a method of .regmetrics; choose another name")
        method = metric_factory.create_metric_method(definition, binds_options)
        setattr(metrics_class, definition.name, method)

    for definition in registry.definitions.values():
        add_metric_method(definition)
    registry.registration_listeners.append(add_metric_method)
