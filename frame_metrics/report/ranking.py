"""The standings that tables and reports show, from the ranking code of `rank_models`."""

from collections.abc import Sequence
from copy import replace
from typing import NamedTuple

import numpy as np

from frame_metrics.backends.base import Backend
from frame_metrics.engines import Array
from frame_metrics.inference.confidence import ConfidenceOptions
from frame_metrics.inference.ranking.standings import rank_losses
from frame_metrics.inference.ranking.tables import rank_query
from frame_metrics.metrics.registry import Metric
from frame_metrics.planning.query import QuerySpec


class Standings(NamedTuple):
    """The models' ranks by one metric, indexed by [segment, model]. See `Ranking`.

    Attributes:
        ranks: From 1 for the best; NaN if the value is undefined or the metric has no best.
        has_equal_coverage: For each segment, whether the ranks are those of the values. Otherwise
            they are those of `relative_skill`, and must not be shown beside the values.
        in_confidence_set: None if the models were not tested.
    """

    ranks: Array
    has_equal_coverage: Array
    relative_skill: Array
    in_confidence_set: Array | None = None

    @staticmethod
    def from_values(metric: Metric, values: Array) -> Standings:
        """Rank values that are all of the same rows."""
        ranks = rank_losses(metric.to_loss(values))
        return Standings(ranks, np.ones(len(values), bool), np.full(values.shape, np.nan))

    @property
    def is_marked(self) -> Array:
        """The models in the confidence set or, without one, the best."""
        if self.in_confidence_set is None:
            return get_best_mask(self.ranks)
        return self.in_confidence_set & ~np.isnan(self.ranks)


def compute_standings(
    backend: Backend, query: QuerySpec, name: str, by: object, confidence: ConfidenceOptions | None
) -> Standings:
    """Rank the models by the metric `name`, as `rank_models` does."""
    query = replace(query, metrics={name: query.metrics[name]}, auxiliaries={}, with_std=False)
    ranking = rank_query(backend, query, by, None, confidence).ranking
    members = None if ranking.confidence_set is None else ranking.confidence_set.is_member
    return Standings(ranking.ranks, ranking.has_equal_coverage, ranking.relative_skill, members)


def get_best_mask(ranks: Array) -> Array:
    """Mark the models with the lowest rank in each segment, unless all models are tied."""
    is_first = ranks == np.fmin.reduce(ranks, axis=1, keepdims=True)
    return np.asarray(is_first & ~is_first.all(axis=1, keepdims=True))


def compute_mean_ranks(ranks_by_metric: Sequence[Array]) -> Array:
    """Average each model's rank over the metrics that rank any model in the segment.

    Ties get their average rank, and an undefined value ranks last.
    """
    ranks = np.stack(ranks_by_metric, axis=2)
    undefined_last = np.nan_to_num(ranks, nan=np.inf)
    own = undefined_last[:, :, None]
    others = undefined_last[:, None, :]
    average_ranks = (others < own).sum(axis=2) + ((others == own).sum(axis=2) + 1) / 2
    is_unranked = np.broadcast_to(np.isnan(ranks).all(axis=1, keepdims=True), ranks.shape)
    return np.asarray(np.ma.array(average_ranks, mask=is_unranked).mean(axis=2).filled(np.nan))
