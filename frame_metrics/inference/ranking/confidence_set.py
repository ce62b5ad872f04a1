"""The model confidence set of Hansen, Lunde and Nason (2011), with the range statistic.

Each step tests whether the remaining models are equally good, by the largest of their paired
statistics, and eliminates the worse model of that pair. The null distribution is drawn from a
normal distribution with the estimated covariance of the losses, so no row is resampled. Each
statistic enters as the normal score of its own p-value, which keeps its degrees of freedom.
"""

from collections.abc import Iterator

import numpy as np
lazy from scipy.special import ndtr, ndtri

from frame_metrics.engines import Array

DRAW_COUNT = 2000  # a p-value of 0.05 then has a standard error of 0.005
# With fewer degrees of freedom, the pairs' statistics are less correlated than normal draws imply.
MIN_SIMULATED_DEGREES_OF_FREEDOM = 9  # chosen by simulation
_MIN_P_VALUE = 1e-300  # keeps the normal scores finite
# Below this, the draws cannot resolve a p-value, and Šidák's bound is used.
_MIN_SIMULATED_P_VALUE = 1 / DRAW_COUNT
# Two models whose difference has less than this fraction of their variance count as one.
_DUPLICATE_TOLERANCE = 1e-10
_BATCH_SIZE = 2**17  # draws times models times segments


def compute_confidence_set_p_values(
    p_values: Array, is_worse: Array, variances: Array, has_common_rows: Array, seed: int
) -> Array:
    """Return each model's p-value by [segment, model], or NaN if none of its pairs was tested.

    Args:
        p_values: The two-sided p-value of each pair, by [segment, i, j]; NaN if it has none.
        is_worse: Whether i has the larger loss of the pair.
        variances: The variance of each pair's difference of losses. NaN selects Šidák's bound.
        has_common_rows: For each segment, whether all pairs were tested on the same units, so that
            `variances` determines their correlations. Other segments use Šidák's bound, which
            holds for any correlations.
        seed: The seed of the draws, which all segments share.
    """
    is_tested = ~np.isnan(p_values)
    has_test = is_tested.any(axis=2)
    scores = np.zeros(p_values.shape)
    is_evidence = is_tested & is_worse
    scores[is_evidence] = -ndtri(np.maximum(p_values[is_evidence], _MIN_P_VALUE) / 2)
    order, statistics = _eliminate_models(scores, has_test)

    # From here on, the models are in `order`: step k tests the first k + 1 of them.
    pair_counts = np.tril(_reorder_pairs(is_tested, order), -1).sum(axis=2).cumsum(axis=1)
    single_p_values = 2 * ndtr(-statistics)
    with np.errstate(divide="ignore"):
        step_p_values = -np.expm1(np.maximum(pair_counts, 1) * np.log1p(-single_p_values))

    tested_counts = has_test.sum(axis=1)
    is_complete = pair_counts[:, -1] == tested_counts * (tested_counts - 1) // 2
    is_uncertain = (pair_counts > 1) & (step_p_values > _MIN_SIMULATED_P_VALUE) & (statistics > 0)
    is_finite = np.isfinite(np.where(is_tested, variances, 0)).all(axis=(1, 2))
    is_uncertain &= (has_common_rows & is_complete & is_finite)[:, None]
    # Only the models up to the last uncertain step have to be drawn.
    model_counts = np.where(is_uncertain, np.arange(1, order.shape[1] + 1), 0).max(axis=1)
    draws = np.random.default_rng(seed).standard_normal(
        (model_counts.max(initial=0), DRAW_COUNT), np.float32
    )

    # The batches run on one thread, because BLAS slows down when several threads call it.
    for count, segments in _iterate_batches(model_counts):
        ordered_variances = _reorder_pairs(variances[segments], order[segments, :count])
        simulated = _simulate_p_values(ordered_variances, statistics[segments, :count], draws)
        bounds = step_p_values[segments, :count]
        step_p_values[segments, :count] = np.where(
            is_uncertain[segments, :count],
            np.clip(simulated, single_p_values[segments, :count], bounds),
            bounds,
        )

    # A model's p-value is the largest of the steps up to its elimination.
    is_step = np.take_along_axis(has_test, order, axis=1)
    running_maximum = np.maximum.accumulate(np.where(is_step, step_p_values, 0)[:, ::-1], axis=1)
    result = np.empty(order.shape)
    np.put_along_axis(result, order, running_maximum[:, ::-1], axis=1)
    return np.where(has_test, result, np.nan)


def _iterate_batches(model_counts: Array) -> Iterator[tuple[int, Array]]:
    """Yield a positive number of models, and a batch of the segments that have that many."""
    for count in np.unique(model_counts[model_counts > 0]).tolist():
        segments = np.flatnonzero(model_counts == count)
        step = max(_BATCH_SIZE // (count * DRAW_COUNT), 1)
        for offset in range(0, len(segments), step):
            yield count, segments[offset : offset + step]


def _eliminate_models(scores: Array, has_test: Array) -> tuple[Array, Array]:
    """Return the models from the last eliminated to the first, and the statistic of each step.

    `scores`, by [segment, i, j], is positive where i is worse than j, and is overwritten. Models
    without a test are eliminated first.
    """
    segments = np.arange(len(scores))
    order = np.empty(has_test.shape, np.intp)
    statistics = np.empty(has_test.shape)
    rivals = scores.argmax(axis=2)
    largest = np.where(has_test, scores.max(axis=2), np.inf)
    for position in reversed(range(has_test.shape[1])):
        worst = largest.argmax(axis=1)
        order[:, position] = worst
        statistics[:, position] = largest[segments, worst]
        largest[segments, worst] = -np.inf
        scores[segments, :, worst] = 0
        # Only a model whose largest score was against the eliminated one has to be updated.
        is_stale = (rivals == worst[:, None]) & (largest > 0) & (largest < np.inf)
        rivals[is_stale] = scores[is_stale].argmax(axis=1)
        largest[is_stale] = scores[is_stale].max(axis=1)
    return order, np.where(np.isinf(statistics), 0, statistics)


def _reorder_pairs(matrices: Array, order: Array) -> Array:
    segments = np.arange(len(order))[:, None, None]
    return np.asarray(matrices[segments, order[:, :, None], order[:, None, :]])


def _simulate_p_values(variances: Array, statistics: Array, draws: Array) -> Array:
    """Return, for each k, how often the range statistic of the first k + 1 models is exceeded."""
    # Each model's loss is drawn relative to that of the first model.
    relative_variances = variances[:, 0]
    covariance = (relative_variances[:, :, None] + relative_variances[:, None, :] - variances) / 2
    scales = np.sqrt(relative_variances)
    divisors = np.where(scales > 0, scales, 1)
    eigenvalues, vectors = np.linalg.eigh(covariance / divisors[:, :, None] / divisors[:, None, :])
    # Unlike other factors, the symmetric square root is continuous in the covariance.
    root = (vectors * np.sqrt(np.maximum(eigenvalues, 0))[:, None, :]) @ vectors.mT
    # A common unit keeps losses of any magnitude within the range of float32.
    factor = root * (scales / divisors.max(axis=1, keepdims=True))[:, :, None]

    # Two-way variances need not form a covariance, so the draws' own variances standardize them.
    products = factor @ factor.mT
    diagonal = np.diagonal(products, axis1=1, axis2=2)
    magnitudes = diagonal[:, :, None] + diagonal[:, None, :]
    drawn_variances = magnitudes - 2 * products
    is_distinct = drawn_variances > _DUPLICATE_TOLERANCE * magnitudes
    precisions = (np.where(is_distinct, drawn_variances, np.inf) ** -0.5).astype(np.float32)

    segment_count, model_count = statistics.shape
    losses = factor.astype(np.float32) @ draws[:model_count]
    buffer = np.empty_like(losses)
    maxima = np.zeros((segment_count, DRAW_COUNT), np.float32)
    p_values = np.ones(statistics.shape)
    for model in range(1, model_count):
        differences = np.subtract(losses[:, :model], losses[:, model, None], out=buffer[:, :model])
        np.abs(differences, out=differences)
        differences *= precisions[:, model, :model, None]
        np.maximum(maxima, differences.max(axis=1), out=maxima)
        exceedance_counts = np.count_nonzero(maxima >= statistics[:, model, None], axis=1)
        p_values[:, model] = (exceedance_counts + 1) / (DRAW_COUNT + 1)
    return p_values
