"""Seeded property tests of the JIT hash table against a dict, with guard pages."""

import copy
from functools import cache
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

from frame_metrics.engines.array.arrow import StringColumn, read_numeric_column
from frame_metrics.engines.array.columns import materialize_column
from frame_metrics.engines.array.jit import compiler, hash_kernel, hash_table
from frame_metrics.engines.array.jit.hash_table import HashTable, hash_encode
from tests.engines.array.jit.guard_pages import copy_to_guarded_memory

SEEDS = range(12)
BINARY_TYPES = [pa.binary(), pa.large_binary(), pa.binary_view()]
# Both sides of each threshold: inline views, short keys, 16-byte steps and the tags 254 and 255.
STRING_LENGTHS = [0, 1, 7, 8, 11, 12, 13, 14, 15, 16, 17, 24, 31, 32, 33, 254, 255, 256, 511]


@pytest.fixture(autouse=True)
def tiny_guarded_table(guarded_side, monkeypatch):
    """Make tables grow often, and guard the text, which kernels reach through raw addresses."""

    def allocate_guarded(shape, dtype):
        return copy_to_guarded_memory(np.empty(shape, dtype), guarded_side)

    guarded_numpy = SimpleNamespace(**(vars(np) | {"empty": allocate_guarded}))
    monkeypatch.setattr(hash_table, "np", guarded_numpy)
    monkeypatch.setattr(hash_table, "INITIAL_KEY_CAPACITY", 2)
    monkeypatch.setattr(hash_table, "INITIAL_TEXT_BYTES", 16)


def draw_strings(rng):
    """Draw byte strings with repeats and nulls. Many differ only in one byte or in their length."""
    max_length = rng.choice([12, 15, 33, 511])
    lengths = [length for length in STRING_LENGTHS if length <= max_length]
    pool = [None] if rng.random() < 0.5 else []
    for length in rng.choice(lengths, rng.integers(1, 120)):
        text = bytearray(length)
        if length:
            text[rng.integers(length)] = rng.choice([0, 1, 254, 255])
        pool.append(bytes(text))
    return [pool[index] for index in rng.integers(0, len(pool), rng.integers(1, 600))]


def to_guarded_column(strings, arrow_type, guarded_side):
    """Return `strings` as a sliced Arrow column whose buffers have no padding."""
    array = pa.array([b"not part of the slice", *strings], arrow_type)
    buffers = [
        None
        if buffer is None
        else pa.py_buffer(copy_to_guarded_memory(np.frombuffer(buffer, np.uint8), guarded_side))
        for buffer in array.buffers()
    ]
    guarded = pa.Array.from_buffers(arrow_type, len(strings), buffers, offset=1)
    return StringColumn(pa.chunked_array([guarded]))


def encode_with_dict(keys):
    """Return the code of each key, and the first row of each code."""
    codes_by_key = {}
    codes = [codes_by_key.setdefault(key, len(codes_by_key)) for key in keys]
    return codes, np.unique(codes, return_index=True)[1].tolist()


@pytest.mark.parametrize("arrow_type", BINARY_TYPES, ids=str)
def test_encode_strings_matches_dict(arrow_type, guarded_side):
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        strings = draw_strings(rng)
        column = to_guarded_column(strings, arrow_type, guarded_side)
        split = int(rng.integers(len(strings) + 1))
        table = HashTable()
        codes = table.encode(column, slice(0, split)).tolist()
        codes += table.encode(column, slice(split, len(strings))).tolist()
        assert (codes, table.first_rows.tolist()) == encode_with_dict(strings), seed


def test_encode_integers_matches_dict():
    special_keys = [None, 0, -1, -2, 254, 255, -(2**63), 2**63 - 1]
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        pool = special_keys + (rng.integers(-100, 100, 80) << rng.integers(0, 56)).tolist()
        keys = [pool[index] for index in rng.integers(0, len(pool), rng.integers(1, 600))]
        table = HashTable()
        column = read_numeric_column(pa.chunked_array([keys], pa.int64()))
        codes = table.encode(column, slice(0, len(keys)))
        assert (codes.tolist(), table.first_rows.tolist()) == encode_with_dict(keys), seed
        assert table.integer_keys[codes].tolist() == [key or 0 for key in keys]


@pytest.mark.slow
@pytest.mark.parametrize("arrow_type", BINARY_TYPES, ids=str)
def test_merge_matches_dict_after_inputs_are_unmapped(arrow_type, guarded_side):
    def encode(table, strings):
        column = to_guarded_column(strings, arrow_type, guarded_side)
        return table.encode(column, slice(0, len(strings)))

    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        left_strings = draw_strings(rng)
        right_strings = draw_strings(rng)
        left = HashTable()
        right = HashTable()
        left_codes = encode(left, left_strings)
        right_codes = encode(right, right_strings)
        merged_codes = left.merge(right)[right_codes].tolist()
        del right
        expected, _ = encode_with_dict(left_strings + right_strings)
        assert left_codes.tolist() + merged_codes == expected, seed
        assert encode(left, right_strings).tolist() == merged_codes, seed


@pytest.mark.slow
def test_encode_prefetches_within_bounds_for_table_larger_than_cache(guarded_side):
    strings = [b"a key of more than 16 bytes %d" % index for index in range(5000)] * 2
    assert len(set(strings)) > hash_kernel.MAX_CACHED_KEYS
    column = to_guarded_column(strings, pa.binary(), guarded_side)
    assert HashTable().encode(column, slice(0, len(strings))).tolist() == list(range(5000)) * 2


@pytest.mark.slow
def test_encode_compares_text_when_all_hashes_collide(guarded_side, monkeypatch):
    monkeypatch.setattr(hash_kernel, "_hash_words", lambda first, second: first & 0)
    monkeypatch.setattr(compiler, "compile_kernel", cache(compiler.compile_kernel.__wrapped__))
    for seed in SEEDS:
        strings = draw_strings(np.random.default_rng(seed))
        column = to_guarded_column(strings, pa.binary(), guarded_side)
        codes = HashTable().encode(column, slice(0, len(strings)))
        assert codes.tolist() == encode_with_dict(strings)[0], seed


@pytest.mark.slow
@pytest.mark.usefixtures("tiny_blocks")
def test_hash_encode_merges_tables_of_threads(guarded_side, monkeypatch):
    monkeypatch.setattr(hash_table, "MAX_CACHED_KEYS", 10)  # Shortens the shared prefix.
    for seed in SEEDS:
        strings = draw_strings(np.random.default_rng(seed))
        result = hash_encode(to_guarded_column(strings, pa.binary_view(), guarded_side))
        codes = materialize_column(result.values, np.intp).tolist()
        assert (codes, result.representative_rows.tolist()) == encode_with_dict(strings), seed


def test_hash_table_cannot_be_copied():
    with pytest.raises(TypeError, match="raw addresses"):
        copy.deepcopy(HashTable())
