"""Engines evaluate a plan. They implement graph operations and know no metric by name."""

from typing import Any

from numpy.typing import NDArray

type Array = NDArray[Any]
