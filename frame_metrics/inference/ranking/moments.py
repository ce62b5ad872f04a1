"""Cross-products of the models' influence values, from which every pair's variance follows.

The influence on a difference is the difference of the influences. A few matrix products over the
units (rows, clusters or time blocks) therefore replace one scan for each pair of models.
"""

import sys
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from frame_metrics.engines import Array
from frame_metrics.engines.state import GroupReducer
from frame_metrics.inference.aggregation import sum_by_group

# The number of influence values that are multiplied at a time, so that they stay in the cache.
_BATCH_SIZE = 2**17
# The assumed rounding error of a cross-product, relative to the sum of its terms' magnitudes.
_RELATIVE_ROUNDING_ERROR = 64 * sys.float_info.epsilon
# A skewness or kurtosis whose rounding error may exceed this is treated as lost to cancellation.
_MAX_SHAPE_ERROR = 1e-3


class CrossMoments(NamedTuple):
    """Sums over the units, indexed by [segment, i, j], for the influence values x of each model.

    `second` sums x_i x_j, `third` sums x_i**2 x_j, `fourth_even` sums x_i**2 x_j**2, and
    `fourth_odd` sums x_i**3 x_j.
    """

    second: Array
    third: Array
    fourth_even: Array
    fourth_odd: Array


class ContrastMoments(NamedTuple):
    """A contrast's sum of squares, and its sums of cubes and fourth powers on that unit scale."""

    sum_of_squares: Array
    skewness: Array
    kurtosis_per_unit: Array


class Contrast(NamedTuple):
    """A function of the scores of two models, for several pairs of models.

    Attributes:
        left, right: The model indices of each pair.
        value: The function's value, by [segment, pair].
        left_slope, right_slope: Its partial derivatives, which broadcast to [segment, pair].
    """

    left: Array
    right: Array
    value: Array
    left_slope: Array | float = 1.0
    right_slope: Array | float = -1.0

    def compute_sum_of_squares(self, products: Array) -> Array:
        """Evaluate the quadratic form of `products`, [segment, i, j], with its rounding error."""
        left_squares = self.left_slope**2 * products[:, self.left, self.left]
        right_squares = self.right_slope**2 * products[:, self.right, self.right]
        cross = 2 * self.left_slope * self.right_slope * products[:, self.left, self.right]
        magnitude = left_squares + right_squares
        return np.asarray(np.maximum(magnitude + cross, 0) + _RELATIVE_ROUNDING_ERROR * magnitude)

    def compute_moments(self, moments: CrossMoments) -> ContrastMoments:
        """Expand the powers of `left_slope * x_left + right_slope * x_right` binomially."""
        i, j = self.left, self.right
        a, b = self.left_slope, self.right_slope
        _, third, even, odd = moments
        squares = self.compute_sum_of_squares(moments.second)
        cubes = a * a * (a * third[:, i, i] + 3 * b * third[:, i, j])
        cubes += b * b * (b * third[:, j, j] + 3 * a * third[:, j, i])
        magnitude = (a * a) ** 2 * even[:, i, i] + (b * b) ** 2 * even[:, j, j]
        mixed = 4 * a * a * odd[:, i, j] + 6 * a * b * even[:, i, j] + 4 * b * b * odd[:, j, i]
        is_accurate = _RELATIVE_ROUNDING_ERROR * magnitude < _MAX_SHAPE_ERROR * squares**2
        return ContrastMoments(
            sum_of_squares=squares,
            skewness=np.where(is_accurate, cubes / (squares * np.sqrt(squares)), 0),
            kurtosis_per_unit=np.where(
                is_accurate, np.maximum(magnitude + a * b * mixed, 0) / squares**2, 0
            ),
        )

    def select_minimum(self, by_model: Array) -> Array:
        """Return the smaller of the two models' values in `by_model`, [segment, model]."""
        return np.asarray(np.minimum(by_model[:, self.left], by_model[:, self.right]))


def iterate_equal_segments(segments: GroupReducer, width: int) -> Iterator[tuple[Array, Array]]:
    """Yield batches of segments of one size, and the indices of their units by [segment, unit].

    The units of a segment keep their order. A batch of several segments has at most `_BATCH_SIZE`
    values if each unit has `width` values.
    """
    if segments.group_count == 1:
        if len(segments.group_codes):
            yield np.zeros(1, np.intp), np.arange(len(segments.group_codes))[None]
        return
    sizes = np.bincount(segments.group_codes, minlength=segments.group_count)
    starts = np.cumsum(sizes) - sizes
    order = segments.group_codes.argsort(kind="stable")
    for size in np.unique(sizes[sizes > 0]).tolist():
        selected = np.flatnonzero(sizes == size)
        step = max(_BATCH_SIZE // (size * width), 1)
        for offset in range(0, len(selected), step):
            batch = selected[offset : offset + step]
            yield batch, order[starts[batch, None] + np.arange(size)]


def _iterate_matrices(influence: Array, segments: GroupReducer) -> Iterator[tuple[Array, Array]]:
    """Yield segment indices, and part of their influence values by [segment, model, unit]."""
    step = max(_BATCH_SIZE // len(influence), 1)
    for batch, units in iterate_equal_segments(segments, len(influence)):
        for offset in range(0, units.shape[1], step):
            if segments.group_count == 1:
                yield batch, influence[None, :, offset : offset + step]
            else:
                values = influence.take(units[:, offset : offset + step], axis=1)
                yield batch, values.transpose(1, 0, 2)


def compute_cross_products(influence: Array, segments: GroupReducer) -> Array:
    """Sum x_i x_j over each segment's units. `influence` is indexed by [model, unit]."""
    products = np.zeros((segments.group_count, len(influence), len(influence)))
    for batch, values in _iterate_matrices(influence, segments):
        products[batch] += values @ values.mT
    return products


def compute_cross_moments(influence: Array, segments: GroupReducer) -> CrossMoments:
    """Sum the products of up to four centered influence values, given by [model, unit]."""
    sums = np.zeros((4, segments.group_count, len(influence), len(influence)))
    second, third, even, odd = sums
    for batch, values in _iterate_matrices(influence, segments):
        squares = values * values
        second[batch] += values @ values.mT
        third[batch] += squares @ values.mT
        even[batch] += squares @ squares.mT
        odd[batch] += (squares * values) @ values.mT
    return CrossMoments(second, third, even, odd)


def center_in_place(values: Array, is_used: Array, segments: GroupReducer) -> Array:
    """Subtract each segment's mean of the used `values`, and set the other values to 0."""
    is_unused = ~is_used
    values[is_unused] = 0
    means = sum_by_group(values, segments) / sum_by_group(is_used, segments)
    values -= means if segments.group_count == 1 else means[segments.group_codes]
    values[is_unused] = 0
    return values
