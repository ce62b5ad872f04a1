"""The types of metric options, and the validation of a value against its annotation."""

import math
import sys
from annotationlib import Format, call_evaluate_function
from collections.abc import Callable, Hashable, Sequence
from numbers import Integral, Rational, Real
from types import NoneType
from typing import Annotated, Any, Literal, NamedTuple, TypeAliasType, Union, get_args, get_origin

from frame_metrics.errors import format_value, require_choice

# Below this magnitude, an integral float converts to an int that prints without an exponent.
_MAX_INTEGRAL_FLOAT = 1e15


class Constraint(NamedTuple):
    """`Annotated` metadata that restricts an option. `requirement` follows "must be" in errors."""

    is_satisfied: Callable[[Any], bool]
    requirement: str


def _exceeds_float_range(value: object) -> bool:
    """Whether `value` is an exact number that `float` cannot represent."""
    if not isinstance(value, Rational):
        return False
    return abs(int(value.numerator)) > int(sys.float_info.max) * int(value.denominator)


def _constrain_number(
    predicate: Callable[[Any], bool], requirement: str, number_type: type = Real
) -> Constraint:
    """Return the constraint that a value is a finite `number_type` and satisfies `predicate`."""

    def is_satisfied(value: Any) -> bool:
        is_number = isinstance(value, number_type) and not _exceeds_float_range(value)
        return is_number and math.isfinite(value) and predicate(value)

    return Constraint(is_satisfied, requirement)


def _constrain_items(item_constraint: Constraint, requirement: str) -> Constraint:
    """Return the constraint that a value is a non-empty tuple of valid items."""

    def is_satisfied(value: object) -> bool:
        if not isinstance(value, tuple) or not value:
            return False
        return all(map(item_constraint.is_satisfied, value))

    return Constraint(is_satisfied, requirement)


_PROBABILITY = _constrain_number(lambda value: 0 <= value <= 1, "a number from 0 to 1")
_PROBABILITIES = _constrain_items(_PROBABILITY, "a list of numbers from 0 to 1")
_LEVEL = _constrain_number(lambda value: 0 < value < 1, "a number between 0 and 1, such as 0.8")
_NON_NEGATIVE = _constrain_number(lambda value: value >= 0, "a number of 0 or more")
_NON_ZERO = _constrain_number(lambda value: value != 0, "a number other than 0")
_POSITIVE = _constrain_number(lambda value: value > 0, "a number above 0")
_FACTOR = _constrain_number(lambda value: value >= 1, "a number of 1 or more")
_POWER = _constrain_number(lambda value: not 0 < value < 1, "at most 0, or at least 1")
_COUNT = _constrain_number(lambda value: value >= 0, "an integer of 0 or more", Integral)
_STEPS = _constrain_number(
    lambda value: 1 <= value <= sys.maxsize, f"an integer from 1 to {sys.maxsize}", Integral
)
_COLUMN_NAME = Constraint(
    lambda value: value is not None and not isinstance(value, bool), "the name of a column"
)
_COLUMN_NAMES = _constrain_items(_COLUMN_NAME, "a list of column names")

type Probability = Annotated[float, _PROBABILITY]
type OptionalProbability = Probability | None
type Probabilities = Annotated[Sequence[float], _PROBABILITIES]
type OptionalProbabilities = Probabilities | None
type Level = Annotated[float, _LEVEL]
type OptionalLevel = Level | None
type NonNegative = Annotated[float, _NON_NEGATIVE]
type NonZero = Annotated[float, _NON_ZERO]
type Positive = Annotated[float, _POSITIVE]
type Factor = Annotated[float, _FACTOR]
type Power = Annotated[float, _POWER]
type Count = Annotated[int, _COUNT]
type Steps = Annotated[int, _STEPS]
type Name = Annotated[str, _COLUMN_NAME]
type OptionalName = Name | None
type Names = Annotated[Sequence[str], _COLUMN_NAMES]
type OptionalNames = Names | None
type Zeros = Literal["keep", "drop"]


class OptionType(NamedTuple):
    """An annotation without its `type` aliases, `Annotated` wrappers and `| None`."""

    base_type: object
    constraints: tuple[Constraint, ...] = ()
    allows_none: bool = False


def parse_annotation(annotation: object) -> OptionType:
    """Unwrap an annotation. A name that is undefined at run time remains a `ForwardRef`."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if isinstance(annotation, TypeAliasType):  # an alias hides its value's origin and metadata
        return parse_annotation(_evaluate_alias(annotation))
    if isinstance(origin, TypeAliasType):  # a subscripted generic alias
        return parse_annotation(origin)
    if origin is Annotated:
        inner = parse_annotation(arguments[0])
        constraints = tuple(item for item in arguments[1:] if isinstance(item, Constraint))
        return inner._replace(constraints=inner.constraints + constraints)
    if origin is Union and len(arguments) == 2 and NoneType in arguments:
        [member] = [argument for argument in arguments if argument is not NoneType]
        return parse_annotation(member)._replace(allows_none=True)
    return OptionType(annotation)


def _evaluate_alias(alias: TypeAliasType) -> object:
    try:
        return alias.__value__
    except NameError:  # the value uses a name that is imported under TYPE_CHECKING
        return call_evaluate_function(alias.evaluate_value, Format.FORWARDREF, owner=alias)


def validate_option(option: str, value: object, annotation: object) -> None:
    """Raise ValueError unless `value` satisfies the constraints and literals of `annotation`."""
    option_type = parse_annotation(annotation)
    if value is None and option_type.allows_none:
        return
    if _exceeds_float_range(value):
        raise ValueError(f"{option} must be within the range of a float, not {format_value(value)}")
    if get_origin(option_type.base_type) is Literal:
        require_choice(option, value, get_args(option_type.base_type))
    for constraint in option_type.constraints:
        if not constraint.is_satisfied(value):
            displayed = format_value(list(value) if isinstance(value, tuple) else value)
            raise ValueError(f"{option} must be {constraint.requirement}, not {displayed}")


def is_column_option(annotation: object) -> bool:
    """Whether an option with this annotation takes one or more column names."""
    constraints = parse_annotation(annotation).constraints
    return _COLUMN_NAME in constraints or _COLUMN_NAMES in constraints


def require_column_name(option: str, value: object, annotation: object) -> None:
    """Raise TypeError if an option that takes one column name received a list or an array."""
    is_array_like = isinstance(value, list) or len(getattr(value, "shape", ())) > 0
    if is_array_like and _COLUMN_NAME in parse_annotation(annotation).constraints:
        raise TypeError(
            f"{option} takes the name of a column, not a {type(value).__name__}; "
            "add the values to the frame first"
        )


def normalize_value(value: Any) -> Hashable:
    """Convert equivalent values to one hashable form, so that a metric has one canonical name."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return tuple(map(normalize_value, value))
    if isinstance(value, float) and value.is_integer() and abs(value) < _MAX_INTEGRAL_FLOAT:
        return int(value)
    if not isinstance(value, Hashable):
        raise TypeError(f"an option takes numbers, names or lists, not {type(value).__name__}")
    return value


def format_option_value(value: object) -> str:
    """Format a normalized value in full, as it appears in a metric's canonical name."""
    if isinstance(value, tuple):
        return f"[{', '.join(map(format_option_value, value))}]"
    return repr(value)
