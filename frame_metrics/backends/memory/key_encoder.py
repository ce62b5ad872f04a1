"""Incremental key encoding: group codes that identify the same keys in every batch."""

from collections.abc import Hashable, Sequence

import numpy as np

from frame_metrics.backends.frame import Frame, Keys
from frame_metrics.engines import Array
from frame_metrics.engines.array.columns import GroupCodes
from frame_metrics.engines.array.incremental_encoding import (
    MAX_DIRECT_CODES,
    IncrementalKeyEncoder,
    IncrementalPairEncoder,
)

_NO_ROWS = np.empty(0, np.intp)


class BatchKeyEncoder:
    """Assigns a permanent code to each combination of keys.

    With the JIT, each column is encoded by its own hash table and the codes are then paired.
    Without it, or for a dtype that the hash table cannot take, each batch is grouped together with
    the keys seen so far, which costs time in proportion to their number.

    Attributes:
        max_unused_codes: An upper bound on the number of assigned codes that have no row.
    """

    def __init__(self, first_batch: Frame, names: Sequence[Hashable], use_jit: bool) -> None:
        self._names = names
        self._adapter = first_batch.adapter
        self._uses_hash_tables = (
            use_jit
            and bool(names)
            and all(
                self._adapter.to_hashable_column(first_batch.get_column(name)) is not None
                for name in names
            )
        )
        if self._uses_hash_tables:
            self._column_encoders = [_ColumnEncoder(first_batch, name) for name in names]
            self._pair_encoders = [IncrementalPairEncoder() for _ in names[1:]]
            self.max_unused_codes = MAX_DIRECT_CODES
        else:
            self._seen_keys = first_batch.get_keys(names).take(_NO_ROWS)
            self._seen_count = 0
            self.max_unused_codes = 0

    def encode(self, batch: Frame) -> GroupCodes | None:
        """Return each row's code, or None if there are no keys."""
        if not self._names:
            return None
        if not self._uses_hash_tables:
            return self._encode_by_regrouping(batch)
        codes, *inner_codes = (encoder.encode(batch) for encoder in self._column_encoders)
        for pair_encoder, inner in zip(self._pair_encoders, inner_codes, strict=True):
            codes = pair_encoder.encode(codes, inner)
        return codes

    def decode(self, codes: Array) -> Keys:
        """Return the keys of `codes`, each of which must have had a row."""
        if not self._uses_hash_tables:
            return self._seen_keys.take(codes)
        codes_by_column = [codes]
        for pair_encoder in reversed(self._pair_encoders):
            codes_by_column[:1] = pair_encoder.decode(codes_by_column[0])
        columns = {
            encoder.name: encoder.decode(column_codes)
            for encoder, column_codes in zip(self._column_encoders, codes_by_column, strict=True)
        }
        return Keys(self._adapter, columns)

    def _encode_by_regrouping(self, batch: Frame) -> GroupCodes:
        batch_keys = batch.get_keys(self._names)
        all_keys = Keys.concatenate([self._seen_keys, batch_keys])
        joint_codes, joint_count = all_keys.get_group_codes(self._names, "numpy")
        seen_codes, batch_codes = np.split(joint_codes, [self._seen_count])
        permanent_codes = np.full(joint_count, -1)
        permanent_codes[seen_codes] = np.arange(self._seen_count)

        unseen_rows = np.flatnonzero(permanent_codes[batch_codes] < 0)
        new_codes, first_indices = np.unique(batch_codes[unseen_rows], return_index=True)
        if len(new_codes):
            permanent_codes[new_codes] = self._seen_count + np.arange(len(new_codes))
            new_keys = batch_keys.take(unseen_rows[first_indices])
            self._seen_keys = Keys.concatenate([self._seen_keys, new_keys])
            self._seen_count += len(new_codes)
        return GroupCodes(permanent_codes[batch_codes], self._seen_count)


class _ColumnEncoder:
    """Encodes one column, and keeps the value of each code that the hash table assigns."""

    def __init__(self, first_batch: Frame, name: Hashable) -> None:
        self.name = name
        self._adapter = first_batch.adapter
        self._empty_column = self._adapter.take(first_batch.get_column(name), _NO_ROWS)
        self._hashed_values = [self._empty_column]
        has_integer_form = self._from_integers(np.empty(0, np.int64)) is not None
        self._encoder = IncrementalKeyEncoder(has_integer_form)

    def encode(self, batch: Frame) -> GroupCodes:
        values = batch.get_column(self.name)
        hashable = self._adapter.to_hashable_column(values)
        assert hashable is not None
        codes, new_rows = self._encoder.encode(hashable)
        if len(new_rows):
            self._hashed_values.append(self._adapter.take(values, new_rows))
        return codes

    def decode(self, codes: Array) -> object:
        """Return the values of `codes`. Directly encoded integers precede the hashed values."""
        parts = self._hashed_values
        if direct_range := self._encoder.direct_range:
            parts = [self._from_integers(np.arange(direct_range.start, direct_range.stop)), *parts]
        return self._adapter.take(self._adapter.concatenate(parts), codes)

    def _from_integers(self, integers: Array) -> object | None:
        return self._adapter.create_series_like(integers, self._empty_column)
