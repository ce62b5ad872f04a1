"""Parser options that cannot be inferred from the contents of a file."""

from collections.abc import Sequence
from dataclasses import dataclass

from frame_metrics.io.times import validate_date_format

_INVALID_DELIMITERS = '"\r\n\0'


@dataclass(frozen=True)
class ReadOptions:
    """The command's parser options. A field that is None is detected or has a default."""

    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    date_format: str | None = None
    sheet: str | None = None
    na: Sequence[str] = ()
    total_rows: str | None = None
    label_case: str | None = None

    def __post_init__(self) -> None:
        if self.delimiter is not None:
            _validate_delimiter(self.delimiter)
        if self.encoding is not None:
            _validate_encoding(self.encoding)
        if self.date_format is not None:
            validate_date_format(self.date_format)


def _validate_delimiter(delimiter: str) -> None:
    if len(delimiter) != 1 or not delimiter.isascii() or delimiter in _INVALID_DELIMITERS:
        raise ValueError(
            f"--delimiter {delimiter!r} is invalid; use 'tab', or one ASCII character that is "
            "not a quote or a line break"
        )


def _validate_encoding(encoding: str) -> None:
    try:
        "".encode(encoding)
    except LookupError:
        raise LookupError(
            f"--encoding {encoding!r} is not a text encoding; use a name such as cp1252 or utf-16"
        ) from None
