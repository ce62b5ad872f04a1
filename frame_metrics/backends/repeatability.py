"""Checksums that detect a lazy source which returns other rows each time that it is read."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from frame_metrics.backends.frame import Frame
from frame_metrics.planning.column_types import NUMBER_KINDS

# Relative to a column's total magnitude. It allows for another order of summation, here and in
# the query that computes the column.
_CHECKSUM_TOLERANCE = 1e-11
# The total magnitude is estimated from about this many values of each batch.
_MAGNITUDE_SAMPLE_SIZE = 1024


class Checksum(NamedTuple):
    """The sum of a column's finite values, and the rounding error that it may have."""

    total: float
    tolerance: float

    @staticmethod
    def from_sum(total: float, magnitude: float, epsilon: float) -> Checksum:
        """`magnitude` is the sum of the absolute values, and `epsilon` that of a `ColumnType`."""
        return Checksum(total, max(_CHECKSUM_TOLERANCE, epsilon) * magnitude)


type Checksums = Mapping[Hashable, Checksum]


def compute_checksums(batch: Frame, columns: Iterable[Hashable]) -> Checksums:
    """Compute the checksum of each numeric one of `columns`, and the row count under None."""
    checksums: dict[Hashable, Checksum] = {None: Checksum(batch.row_count, 0)}
    for name in columns:
        # A derived name is left out: it can stand for another expression in each backend.
        if not isinstance(name, str):
            continue
        column_type = batch.get_column_type(name)
        if column_type.kind not in NUMBER_KINDS or column_type.is_categorical:
            continue
        values = batch.get_numeric_column(name)[0 : batch.row_count]
        with np.errstate(all="ignore"):
            total = values.sum(dtype=np.float64)
            if not np.isfinite(total):
                values = values[np.isfinite(values)]
                total = values.sum(dtype=np.float64)
            stride = len(values) // _MAGNITUDE_SAMPLE_SIZE + 1
            magnitude = max(abs(total), stride * abs(values[::stride].astype(np.float64)).sum())
        checksums[name] = Checksum.from_sum(float(total), float(magnitude), column_type.epsilon)
    return checksums


def merge_checksums(parts: Iterable[Checksums]) -> Checksums:
    """Add the checksums of the batches of one reading."""
    merged: dict[Hashable, Checksum] = {}
    for part in parts:
        for name, checksum in part.items():
            total, tolerance = merged.get(name, (0, 0))
            merged[name] = Checksum(total + checksum.total, tolerance + checksum.tolerance)
    return merged


class ReadingVerifier:
    """Raises if a reading has other checksums than the first complete reading."""

    def __init__(self, source_name: str) -> None:
        self._source_name = source_name
        self._checksums: dict[Hashable, Checksum] = {}

    def verify_checksums(self, checksums: Checksums) -> None:
        for name, checksum in checksums.items():
            first = self._checksums.setdefault(name, checksum)
            if abs(checksum.total - first.total) > checksum.tolerance + first.tolerance:
                raise ValueError(
                    f"this call reads its input from {self._source_name} more than once, and a "
                    "later reading returned other rows, as an unseeded sample does; collect or "
                    "store the rows first"
                )

    def verify_batches(self, batches: Iterable[Frame], columns: list[Hashable]) -> Iterator[Frame]:
        """Yield `batches`, and then verify the checksums of `columns`."""
        parts = []
        for batch in batches:
            parts.append(compute_checksums(batch, columns))
            yield batch
        self.verify_checksums(merge_checksums(parts))
