"""Encode keys batch by batch, so that a code denotes the same key in every batch.

Both encoders start with direct encoding and switch to the JIT hash table when the keys no longer
fit, without changing any code. Some codes may be unused, as in any `GroupCodes`.

They require the JIT. The `new_process` benchmarks "40M rows of Parquet" need them: the alternative
re-encodes all known keys together with every batch.
"""

import numpy as np

from frame_metrics.engines import Array
from frame_metrics.engines.array.arrow import StringColumn
from frame_metrics.engines.array.columns import ChunkedColumn, Column, GroupCodes
from frame_metrics.engines.array.encoding import (
    encode_directly,
    find_integer_range,
    find_used_codes,
    ravel_code_pairs,
)
lazy from frame_metrics.engines.array.jit.hash_table import HashTable

# Direct encoding allocates accumulators for unused codes too, so its growth is limited.
MAX_DIRECT_CODES = 1 << 18
# A batch may add more codes than this only if it uses `_MIN_USED_FRACTION` of them.
_MAX_UNCHECKED_NEW_CODES = 1 << 11
_MIN_USED_FRACTION = 0.25
# The first range is extended by 1/64 at each end, for keys of later batches that are just outside.
_RANGE_MARGIN_DIVISOR = 64
# A hashed pair of codes is the integer `outer * _PAIR_STRIDE + inner`.
_PAIR_STRIDE = 1 << 32


def _build_hash_table(keys: Array) -> HashTable:
    """Return a table in which the distinct integers `keys` have the codes 0, 1, 2, ..."""
    table = HashTable()
    table.encode(keys, slice(0, len(keys)))
    return table


def _is_dense_enough(batch_codes: GroupCodes, previous_count: int) -> bool:
    """Return whether direct encoding may grow from `previous_count` codes to those of a batch."""
    if batch_codes.group_count > MAX_DIRECT_CODES:
        return False
    new_count = batch_codes.group_count - previous_count
    if new_count <= _MAX_UNCHECKED_NEW_CODES:
        return True
    used_count = int(np.count_nonzero(find_used_codes(batch_codes) >= previous_count))
    return used_count >= _MIN_USED_FRACTION * new_count


class IncrementalKeyEncoder:
    """Encodes one key column.

    If `allow_direct` is true, the integer keys in `direct_range` have the first codes, in order.
    Every other key gets the next free code when it first occurs.
    """

    def __init__(self, allow_direct: bool) -> None:
        self.direct_range = range(0)
        self._table = None if allow_direct else HashTable()

    def __len__(self) -> int:
        return len(self.direct_range if self._table is None else self._table)

    def encode(self, keys: Column | StringColumn) -> tuple[GroupCodes, Array]:
        """Return the codes of a batch, and the row index of each newly hashed key in code order."""
        if self._table is None:
            assert not isinstance(keys, StringColumn)
            if not len(keys) or self._try_extend_range(keys):
                codes = encode_directly(keys, self.direct_range.start, len(self))
                return codes, np.empty(0, np.intp)
            direct_keys = np.arange(self.direct_range.start, self.direct_range.stop)
            self._table = _build_hash_table(direct_keys)
        previous_count = len(self)
        values = self._table.encode(keys, slice(0, len(keys)))
        return GroupCodes(values, len(self)), self._table.first_rows[previous_count:].copy()

    def _try_extend_range(self, keys: Column) -> bool:
        """Extend `direct_range` to include `keys`, unless a code would change or be too sparse."""
        if isinstance(keys, ChunkedColumn) and keys.has_nulls:
            return False
        minimum, maximum = find_integer_range(keys)
        if self.direct_range:
            start = self.direct_range.start
            stop = max(self.direct_range.stop, maximum + 1)
        else:
            margin = (maximum - minimum) // _RANGE_MARGIN_DIVISOR
            start = minimum - margin if minimum < 0 else max(minimum - margin, 0)
            stop = maximum + 1 + margin
        if minimum < start or start < -(2**63) or stop >= 2**63:
            return False
        if not _is_dense_enough(encode_directly(keys, start, stop - start), len(self)):
            return False
        self.direct_range = range(start, stop)
        return True


class IncrementalPairEncoder:
    """Encodes pairs of codes, which combines the encoders of several key columns.

    A pair is encoded as `outer * inner_count + inner` until `inner_count` changes or the codes
    become too sparse, and is hashed from then on.
    """

    def __init__(self) -> None:
        self._outer_count = 0
        self._inner_count = 0
        self._table: HashTable | None = None

    def __len__(self) -> int:
        return self._outer_count * self._inner_count if self._table is None else len(self._table)

    def encode(self, outer: GroupCodes, inner: GroupCodes) -> GroupCodes:
        """Return the code of the pair (`outer`, `inner`) for each row of a batch."""
        if self._table is None:
            direct_codes = GroupCodes(
                ravel_code_pairs(outer, inner, inner.group_count),
                outer.group_count * inner.group_count,
            )
            has_same_stride = self._inner_count in (0, inner.group_count)
            if has_same_stride and _is_dense_enough(direct_codes, len(self)):
                self._outer_count = outer.group_count
                self._inner_count = inner.group_count
                return direct_codes
            known_outer, known_inner = self.decode(np.arange(len(self)))
            self._table = _build_hash_table(known_outer * _PAIR_STRIDE + known_inner)
        pairs = ravel_code_pairs(outer, inner, _PAIR_STRIDE)
        values = self._table.encode(pairs, slice(0, len(pairs)))
        return GroupCodes(values, len(self))

    def decode(self, codes: Array) -> tuple[Array, Array]:
        """Return the outer and the inner code of each pair in `codes`."""
        if self._table is None:
            return np.divmod(codes, self._inner_count)
        return np.divmod(self._table.integer_keys[codes], _PAIR_STRIDE)
