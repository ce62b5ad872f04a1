"""The metric registry: definitions, their options, and the lookup of metrics by name."""

import ast
import inspect
import math
from annotationlib import Format, ForwardRef, get_annotations
from collections.abc import Callable, Hashable, Iterable, Mapping, Sized
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal, SupportsIndex, get_args, overload

import numpy as np
from numpy.typing import NDArray

from frame_metrics import options
from frame_metrics.errors import (
    format_unknown_name,
    format_value,
    require_choice,
    require_distinct,
    truncate_text,
)
from frame_metrics.formula import properties
from frame_metrics.formula.distributions import ForecastStatistic, find_statistics
from frame_metrics.formula.graph import Formula, to_numeric
from frame_metrics.formula.roles import find_role_nodes
from frame_metrics.metrics.aliases import describe_alias, format_unknown_metric

type Direction = Literal["lower", "higher", "closest", "none"]
type Unit = Literal["actual", "squared", "fraction", "share", "ratio", "score", "other"]

# Long enough for `crps` on several thousand columns, and short enough to parse at once.
MAX_SPECIFICATION_LENGTH = 100_000

# Stored histories and reports of 0.2.0 identify these metrics by a name with all of their columns.
_LABELLED_IN_FULL = ("crps", "scaled_crps", "multi_quantile_loss", "scaled_multi_quantile_loss")

# Inserted before the first example of each built-in metric's docstring.
_EXAMPLE_FRAME = (
    ">>> df = pd.DataFrame(dict(y=[100, 120, 90, 150, 200], p=[110, 115, 60, 150, 245]))"
)


class AccessorHooks:
    """Functions that `frame_metrics.api` installs, because this package may not import it."""

    score_values: Callable[..., object]


class MetricDefinition[**Options]:
    """A registered metric function. Call it with options for a `Metric`, or with data to score."""

    def __init__(
        self,
        build: Callable[Options, Formula],
        *,
        family: MetricFamily,
        direction: Direction,
        best: float | str | None,
        value_range: tuple[float, float],
        unit: Unit,
        scores_quantiles: bool,
    ) -> None:
        self.build = build
        self.name = self.__name__ = build.__name__
        self.family = family.name
        self.is_built_in = family.is_built_in
        self.direction = direction
        self.best = best
        self.range = value_range
        self.unit = unit
        self.scores_quantiles = scores_quantiles
        self.__signature__ = inspect.signature(build, annotation_format=Format.STRING)
        self.parameters = self.__signature__.parameters
        self.summary, _, details = inspect.cleandoc(build.__doc__ or self.name).partition("\n\n")
        if self.is_built_in:
            details = details.replace(">>> ", f"{_EXAMPLE_FRAME}\n>>> ", 1)
        low, high = value_range
        metadata = f"Range: {low:g} to {high:g}.\nBest: {self._format_best_value()}."
        self.description = f"{self.summary}\n\n{metadata}\n{details}".strip()
        self.__doc__ = self.description  # `api.methods` appends the parameters

    def _format_best_value(self) -> str:
        if self.direction == "none":
            return "none; the metric is descriptive"
        if self.best is None:
            best = "depends on the data"
        elif isinstance(self.best, str):
            best = f"the option `{self.best}`"
        else:
            best = f"{self.best:g}"
        return best if self.direction == "closest" else f"{best}; {self.direction} is better"

    @cached_property
    def option_types(self) -> dict[str, object]:
        """The annotation of each option. A name that is undefined at run time is a `ForwardRef`."""
        function = inspect.unwrap(self.build)
        annotations = get_annotations(function, format=Format.FORWARDREF)
        return {
            name: ForwardRef(annotation, owner=function).evaluate(format=Format.FORWARDREF)
            if isinstance(annotation, str)
            else annotation
            for name, annotation in annotations.items()
            if name != "return"
        }

    def is_column_option(self, option: str) -> bool:
        return options.is_column_option(self.option_types.get(option))

    @overload
    def __call__(self, *args: Options.args, **kwargs: Options.kwargs) -> Metric: ...
    @overload
    def __call__(self, actual: Sized, predicted: object, **options: object) -> Any: ...
    def __call__(self, *args: object, **kwargs: object) -> object:
        if args or "actual" in kwargs or "y_true" in kwargs:
            return AccessorHooks.score_values(self, *args, **kwargs)
        return self.with_options(kwargs)

    def with_options(self, arguments: Mapping[str, object]) -> Metric:
        """Validate the option values in `arguments`, and return the metric that they specify."""
        unknown_names = [name for name in arguments if name not in self.parameters]
        if unknown_names:
            raise TypeError(
                format_unknown_name(f"option of {self.name}:", unknown_names[0], self.parameters)
            )
        non_default_options = []
        for name, parameter in self.parameters.items():
            if name in arguments:
                annotation = self.option_types.get(name)
                options.require_column_name(name, arguments[name], annotation)
                value = options.normalize_value(arguments[name])
                options.validate_option(name, value, annotation)
                if value != parameter.default:
                    non_default_options.append((name, value))
            elif parameter.default is parameter.empty:
                raise TypeError(f"{self.name} needs the option {name}; pass {name}=")
        return _build_metric(self, tuple(non_default_options))

    @cached_property
    def has_required_options(self) -> bool:
        """Whether some option must be set, even if the choice is between several."""
        if any(parameter.default is parameter.empty for parameter in self.parameters.values()):
            return True
        if not self.is_built_in:
            return False
        try:
            self.with_options({})
        except TypeError:
            return True
        return False

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        """Pickle a built-in definition by name, as a module-level function is."""
        if self.is_built_in:
            return _get_definition, (self.name,)
        return super().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return f"<metric {self.name}>"


@dataclass(frozen=True, eq=False, repr=False)
class Metric:
    """A metric with its options set. It holds no function, so it can be pickled for workers.

    Attributes:
        name: The canonical name, such as `within(tolerance=0.05)`, with the non-default options.
        formula: The aggregate expression that computes the value.
        direction: Which values are better: "lower", "higher", "closest" to `best`, or "none".
        best: The best value, or None if there is none or it depends on the data.
        range: The lowest and highest possible values.
        unit: The unit of the value, which selects its formatting and its interval method.
        doc: The docstring of the definition.
        scores_quantiles: Whether the predictions are quantiles or interval bounds.
        definition_name: The name without options; empty if the metric is not registered.
        options: The options that differ from their defaults.
        is_built_in: Whether frame_metrics defines the metric.
    """

    name: str
    formula: Formula
    direction: Direction
    best: float | None
    range: tuple[float, float]
    unit: Unit
    doc: str
    scores_quantiles: bool = False
    definition_name: str = ""
    options: Mapping[str, Hashable] = frozendict()
    is_built_in: bool = False

    def __repr__(self) -> str:
        return self.name

    def __call__(self, actual: Sized, predicted: object, **options: object) -> Any:
        return AccessorHooks.score_values(self, actual, predicted, **options)

    @staticmethod
    def from_formula(formula: Formula) -> Metric:
        """Wrap an aggregate expression as an unnamed metric that is not registered."""
        return Metric("", formula, "lower", None, (-math.inf, math.inf), "other", "")

    @property
    def supports_sum_to(self) -> bool:
        """Whether the input columns can be summed over rows, unlike quantiles and scales."""
        roles = find_role_nodes([self.formula])
        is_probabilistic = self.scores_quantiles or bool(self.statistics)
        return not is_probabilistic and all(role.value.kind != "attribute" for role in roles)

    @cached_property
    def statistics(self) -> list[ForecastStatistic]:
        """What the formula reads from quantiles in long form, or from samples."""
        return find_statistics([self.formula])

    @property
    def label(self) -> str:
        """The default name of the result column: `name`, unless that lists quantile columns."""
        is_shortened = self.is_built_in and self.definition_name not in _LABELLED_IN_FULL
        return self.definition_name if is_shortened and "columns" in self.options else self.name

    @property
    def summary(self) -> str:
        """The first paragraph of the docstring."""
        return self.doc.partition("\n\n")[0]

    def get_doc_field(self, label: str) -> str:
        """Return the text after a `label` such as "Formula" in the docstring, or "" if absent."""
        prefix = f"{label}: "
        lines = (line for line in self.doc.splitlines() if line.startswith(prefix))
        return next(lines, "").removeprefix(prefix)

    @property
    def is_total(self) -> bool:
        """Whether the value grows with the number of rows, as a sum does and a mean does not."""
        return properties.is_total(self.formula)

    @property
    def uses_extreme_value(self) -> bool:
        """Whether the value depends on a minimum or a maximum."""
        return properties.uses_extreme_value(self.formula)

    @property
    def uses_cumulative_sum(self) -> bool:
        """Whether the value depends on a cumulative sum over time."""
        return properties.uses_cumulative_sum(self.formula)

    @property
    def can_rank(self) -> bool:
        """Whether the values are ordered from better to worse."""
        return self.best is not None if self.direction == "closest" else self.direction != "none"

    def require_ranking(self) -> None:
        """Raise ValueError unless `can_rank` is true."""
        if self.can_rank:
            return
        if self.direction == "closest":
            fix = "pass the option that sets it, such as level=0.8"
        else:
            fix = "use a metric that is not descriptive"
        raise ValueError(
            f"{truncate_text(self.name)} has no best value, so it cannot rank or compare; {fix}"
        )

    def to_loss[Value: (float, NDArray[np.float64])](self, value: Value) -> Value:
        """Convert `value` to a scale on which lower is better; NaN unless `can_rank`."""
        if not self.can_rank:
            return value * math.nan
        if self.direction == "closest":
            return abs(value - (self.best or 0))
        return value if self.direction == "lower" else -value


@lru_cache(maxsize=1024)
def _build_metric(
    definition: MetricDefinition[...], option_items: tuple[tuple[str, Hashable], ...]
) -> Metric:
    """Build the metric for validated non-default options, in the order of the signature."""
    option_values = frozendict(option_items)
    formula = definition.build(**option_values)
    if not isinstance(formula, Formula) or formula.per_row:
        raise TypeError(
            f"{definition.name} returned {format_value(formula)}; "
            "a metric must return an aggregate of the rows, such as mean(...)"
        )
    best: Any = definition.best
    if isinstance(definition.best, str):  # the name of the option that holds the best value
        best = option_values.get(definition.best, definition.parameters[definition.best].default)
    option_text = ", ".join(
        f"{name}={options.format_option_value(value)}" for name, value in option_items
    )
    return Metric(
        name=f"{definition.name}({option_text})" if option_items else definition.name,
        formula=to_numeric(formula),
        direction=definition.direction,
        best=best,
        range=definition.range,
        unit=definition.unit,
        doc=definition.description,
        scores_quantiles=definition.scores_quantiles,
        definition_name=definition.name,
        options=option_values,
        is_built_in=definition.is_built_in,
    )


type MetricLike = str | Metric | MetricDefinition[...]
type MetricsLike = MetricLike | Iterable[MetricLike] | Mapping[str, MetricLike]

definitions: dict[str, MetricDefinition[...]] = {}  # by case-folded name
# Accessors subscribe to add a method for each metric. A listener rejects a metric by raising.
registration_listeners: list[Callable[[MetricDefinition[...]], None]] = []


def _get_definition(name: str) -> MetricDefinition[...]:
    return definitions[name]


@dataclass(frozen=True)
class MetricFamily:
    """A named group of metrics, which `metrics=` accepts in place of its members."""

    name: str
    is_built_in: bool = True

    def metric[**Options](
        self,
        *,
        direction: Direction,
        best: float | str | None = None,
        range: tuple[float, float] | None = None,
        unit: Unit = "other",
        scores_quantiles: bool = False,
    ) -> Callable[[Callable[Options, Formula]], MetricDefinition[Options]]:
        """Return a decorator that registers a function from options to a formula as a metric.

        Args:
            direction: Which values are better: "lower", "higher" or "closest" to `best`. "none"
                marks a descriptive metric, which cannot rank models.
            best: The best value, or the name of the option that holds it.
            range: The lowest and highest possible values. Defaults to all values on the worse
                side of `best`.
            unit: The unit of the value. "share" marks a fraction of the rows.
            scores_quantiles: Whether the predictions are quantiles or interval bounds. These
                cannot be summed, so the metric does not support `sum_to`.
        """
        require_choice("direction", direction, get_args(Direction.__value__))
        require_choice("unit", unit, get_args(Unit.__value__))
        if direction == "closest" and best is None:
            raise ValueError('direction="closest" requires a target value; pass best=')
        low, high = range or _get_default_range(direction, best, unit)

        def register(build: Callable[Options, Formula]) -> MetricDefinition[Options]:
            definition = MetricDefinition(
                build,
                family=self,
                direction=direction,
                best=best,
                value_range=(float(low), float(high)),
                unit=unit,
                scores_quantiles=scores_quantiles,
            )
            key = definition.name.casefold()
            if key in definitions and definitions[key].is_built_in:
                raise ValueError(f"{definition.name!r} is a built-in metric; choose another name")
            for listener in registration_listeners:
                listener(definition)
            definitions[key] = definition
            _parse_specification.cache_clear()
            return definition

        return register


metric = MetricFamily("custom", is_built_in=False).metric


def _get_default_range(
    direction: Direction, best: float | str | None, unit: Unit
) -> tuple[float, float]:
    if unit == "share":
        return 0, 1
    if direction == "lower" and isinstance(best, int | float):
        return best, math.inf
    if direction == "higher" and isinstance(best, int | float):
        return -math.inf, best
    return -math.inf, math.inf


@lru_cache(maxsize=1024)
def _parse_specification(specification: str) -> Metric:
    """Parse a specification such as `within(tolerance=0.05)`. The text is never executed."""
    if len(specification) > MAX_SPECIFICATION_LENGTH:
        raise ValueError(
            f"the metric {format_value(specification)} has {len(specification):,} characters, and "
            f"the limit is {MAX_SPECIFICATION_LENGTH:,}; pass an object from frame_metrics.metrics"
        )
    name, parenthesis, argument_text = specification.strip().partition("(")
    definition = definitions.get(name.strip().casefold())
    if definition is None:
        raise ValueError(
            describe_alias(specification) or format_unknown_metric(name.strip(), definitions)
        )
    try:
        arguments = _parse_keywords(argument_text) if parenthesis else {}
    except SyntaxError, ValueError, TypeError, OverflowError, RecursionError, MemoryError:
        raise ValueError(
            f"cannot read the metric {format_value(specification)}; pass each option once, "
            "as a keyword with a literal value, such as within(tolerance=0.05)"
        ) from None
    option_names = {option.casefold(): option for option in definition.parameters}
    return definition.with_options(
        {option_names.get(keyword, keyword): value for keyword, value in arguments.items()}
    )


def _parse_keywords(argument_text: str) -> dict[str, Hashable]:
    """Parse the text after the opening parenthesis of a call. A bare identifier is a string."""
    call = ast.parse(f"f({argument_text}", mode="eval").body
    if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name) or call.args:
        raise ValueError("expected one call with keyword arguments only")
    arguments: dict[str, Hashable] = {}
    for keyword in call.keywords:
        if keyword.arg is None or keyword.arg.casefold() in arguments:
            raise ValueError("expected distinct keywords")
        node = keyword.value
        value = node.id if isinstance(node, ast.Name) else ast.literal_eval(node)
        options.normalize_value(value)  # raises TypeError for a set or a dict
        arguments[keyword.arg.casefold()] = value
    return arguments


def resolve_metric(metric: MetricLike) -> Metric:
    """Convert a specification string or a definition, with its default options, to a `Metric`."""
    if isinstance(metric, Metric):
        return metric
    if isinstance(metric, MetricDefinition):
        return metric()
    if isinstance(metric, str):
        return _parse_specification(metric)
    raise TypeError(
        f"a metric is a name or an object from frame_metrics.metrics, not {format_value(metric)}"
    )


def resolve_metrics(
    metrics: MetricsLike,
    is_applicable: Callable[[Metric], bool] = lambda _: True,
    *,
    has_distributions: bool = False,
) -> dict[str, Metric]:
    """Convert the argument `metrics` to a dict from result column names to metrics.

    "all" and a family name expand to the members that have no required option and for which
    `is_applicable` is true. Those that read quantiles or samples need `has_distributions`.
    """

    def is_included(member: Metric) -> bool:
        return (has_distributions or not member.statistics) and is_applicable(member)

    if isinstance(metrics, Mapping):
        resolved = {name: resolve_metric(metric) for name, metric in metrics.items()}
    elif isinstance(metrics, Iterable) and not isinstance(metrics, str):
        resolved = _resolve_list(metrics, is_included)
    else:
        resolved = _resolve_list([metrics], is_included)
    if not resolved:
        raise ValueError(
            "metrics is empty, or has no metric that applies to this call; name at least one"
        )
    return resolved


def _resolve_list(
    items: Iterable[MetricLike], is_applicable: Callable[[Metric], bool]
) -> dict[str, Metric]:
    resolved: dict[str, Metric] = {}
    explicit_names: list[Hashable] = []
    for item in items:
        if members := _get_family_members(item):
            applicable = filter(is_applicable, map(resolve_metric, members))
            resolved |= {member.name: member for member in applicable}
        else:
            metric = resolve_metric(item)
            is_taken = resolved.get(metric.label, metric).name != metric.name
            resolved[metric.name if is_taken else metric.label] = metric
            explicit_names.append(metric.name)
    require_distinct(explicit_names, "metrics names {} twice; remove the duplicate")
    return resolved


def _get_family_members(item: MetricLike) -> list[MetricDefinition[...]]:
    """Return the definitions that "all" or a family name selects; empty for any other `item`."""
    if not isinstance(item, str):
        return []
    family = item.strip().casefold()
    if family in definitions:  # a metric's name takes precedence
        return []
    return [
        definition
        for definition in definitions.values()
        if (definition.is_built_in if family == "all" else definition.family == family)
        and not definition.has_required_options
    ]
