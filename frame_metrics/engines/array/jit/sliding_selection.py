"""Order statistics of windows that only move forward, from a bitset of the values in the window.

Each row has a key: its position among the sorted values of all rows. The bitset contains the keys
of the current window. A cursor stays at the selected key, and moves by about one member for each
row that enters or leaves the window.
"""

from typing import NamedTuple

import numpy as np

from frame_metrics.engines import Array
from frame_metrics.engines.array.jit.compiler import JitKernel
from frame_metrics.engines.array.jit.ir import IRBuilder, Pointer, Value

_WORD_SHIFT = 6  # A word has 2**6 bits.
_LAST_BIT = 63
# Each level count has its own kernel. Three levels cover 262,144 keys.
_MIN_LEVEL_COUNT = 3


class _Bitset:
    """Emits the operations of a hierarchical bitset, which skip empty words in logarithmic time.

    Bit `i` of a level is set if word `i` of the level before it is not zero. The last level is a
    single word. A search requires that the member it looks for exists.
    """

    def __init__(self, builder: IRBuilder, levels: list[Pointer]) -> None:
        self._builder = builder
        self._levels = levels

    def add(self, key: Value) -> None:
        for words in self._levels:
            words[key >> _WORD_SHIFT] |= key.coerce(1) << (key & _LAST_BIT)
            key = key >> _WORD_SHIFT

    def remove(self, key: Value) -> None:
        bit = key.coerce(1)
        for words in self._levels:
            word = words[key >> _WORD_SHIFT] & ~(bit << (key & _LAST_BIT))
            key = key >> _WORD_SHIFT
            words[key] = word
            bit = word.equals(0).select(1, 0)

    def find_next(self, key: Value, level: int = 0) -> Value:
        """Return the smallest member that is at least `key`."""
        words = self._levels[level]
        bits = words[key >> _WORD_SHIFT] >> (key & _LAST_BIT)
        member = self._builder.make_variable(key + bits.count_trailing_zeros())
        if level + 1 < len(self._levels):
            with self._builder.if_then(bits.equals(0), unlikely=True):
                index = self.find_next((key >> _WORD_SHIFT) + 1, level + 1)
                member.store((index << _WORD_SHIFT) + words[index].count_trailing_zeros())
        return member.load()

    def find_previous(self, key: Value, level: int = 0) -> Value:
        """Return the largest member that is at most `key`."""
        words = self._levels[level]
        bits = words[key >> _WORD_SHIFT] << (~key & _LAST_BIT)
        member = self._builder.make_variable(key - bits.count_leading_zeros())
        if level + 1 < len(self._levels):
            with self._builder.if_then(bits.equals(0), unlikely=True):
                index = self.find_previous((key >> _WORD_SHIFT) - 1, level + 1)
                member.store(
                    (index << _WORD_SHIFT) + _LAST_BIT - words[index].count_leading_zeros()
                )
        return member.load()


class _Selection[Buffer](NamedTuple):
    """The inputs and outputs of the kernel, with one element per window."""

    starts: Buffer
    stops: Buffer
    ranks: Buffer  # Zero-based, and less than the length of a window that is not empty.
    lower_keys: Buffer  # Output: the key at the rank.
    upper_keys: Buffer  # Output: the key at the next rank, or `key_count` if there is none.


@JitKernel
def _slide_cursor(
    builder: IRBuilder,
    key_count: Value,
    keys: Pointer,
    levels: list[Pointer],
    window_count: Value,
    selection: _Selection[Pointer],
) -> None:
    bitset = _Bitset(builder, levels)
    bitset.add(key_count)  # A sentinel, so that every key has a next member.
    cursor = builder.make_variable(0)
    members_below_cursor = builder.make_variable(0)
    previous_start = builder.make_variable(0)
    previous_stop = builder.make_variable(0)
    with builder.for_range(0, window_count) as window:
        start = selection.starts[window]
        stop = selection.stops[window]
        with builder.for_range(previous_stop, stop) as row:
            key = keys[row]
            bitset.add(key)
            members_below_cursor.store(members_below_cursor + (key < cursor).select(1, 0))
        with builder.for_range(previous_start, start) as row:
            key = keys[row]
            bitset.remove(key)
            members_below_cursor.store(members_below_cursor - (key < cursor).select(1, 0))
        previous_start.store(start)
        previous_stop.store(stop)

        with builder.if_then(start < stop):
            rank = selection.ranks[window]
            with builder.for_range(rank, members_below_cursor):
                cursor.store(bitset.find_previous(cursor - 1))
            cursor.store(bitset.find_next(cursor))  # The cursor's own row may have left.
            with builder.for_range(members_below_cursor, rank):
                cursor.store(bitset.find_next(cursor + 1))
            members_below_cursor.store(rank)
            selection.lower_keys[window] = cursor
            selection.upper_keys[window] = bitset.find_next(cursor + 1)


def select_sliding_keys(keys: Array, starts: Array, stops: Array, ranks: Array) -> Array:
    """Return the key at `ranks[i]` in each `keys[starts[i]:stops[i]]`, and that at the next rank.

    `keys` must be a permutation of its indices, and no bound may decrease. The result has the shape
    (2, window count). It is unspecified for an empty window, and for a next rank that is too large.
    """
    if ((ranks < 0) | (ranks >= np.maximum(stops - starts, 1))).any():
        raise ValueError("a rank is outside its window, so the kernel would read out of bounds")
    level_count = max(_MIN_LEVEL_COUNT, (len(keys).bit_length() - 1) // _WORD_SHIFT + 1)
    levels = [
        np.zeros((len(keys) >> (_WORD_SHIFT * level)) + 1, np.int64)
        for level in range(1, level_count + 1)
    ]
    selected_keys = np.zeros((2, len(starts)), np.int64)
    inputs = [np.ascontiguousarray(field, np.int64) for field in (starts, stops, ranks)]
    _slide_cursor(len(keys), keys, levels, len(starts), _Selection(*inputs, *selected_keys))
    return selected_keys
