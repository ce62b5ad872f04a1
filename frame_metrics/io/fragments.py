"""Reads each file once into a `Fragment`.

Numbers are parsed here, with one decimal mark for all files. Labels and times stay text, because
`dataset` infers their types from all files.
"""

import zlib
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from itertools import groupby
from json import JSONDecodeError
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import polars as pl
lazy import pyarrow as pa

from frame_metrics.io import formats
from frame_metrics.io.columns import (
    IS_TOTAL_NODE,
    ROW_NUMBER,
    TYPED_PREFIX,
    UNREQUESTED_PREFIX,
    ColumnRoles,
    select_column,
)
from frame_metrics.io.files import get_partition_values
from frame_metrics.io.labels import LabelRegistry, normalize_text
from frame_metrics.io.numbers import NumberParser, parse_number
from frame_metrics.io.options import ReadOptions
from frame_metrics.io.spool import Spool, SpooledBatch
from frame_metrics.io.total_rows import TotalRowDetector, apply_total_node_policy, is_total_node

# What the parsers of other libraries raise for a corrupt file, besides Arrow's own errors.
_READ_ERRORS = (
    BadZipFile,
    EOFError,
    KeyError,
    OSError,
    RecursionError,
    SyntaxError,
    ValueError,
    pl.exceptions.PolarsError,
    zlib.error,
)


class ReadContext(NamedTuple):
    """What the predictions, the actuals and the training data of one run share.

    Attributes:
        labels: None if no file is text or a workbook, so that labels are used as stored.
        sums_rows: Whether the run adds rows up, and so would count a hierarchy's totals twice.
        directory_column: A column that is the name of a file's directory, if the file lacks it.
    """

    options: ReadOptions
    labels: LabelRegistry | None = None
    sums_rows: bool = False
    directory_column: str | None = None

    @property
    def detects_total_nodes(self) -> bool:
        return self.sums_rows and self.options.total_rows != "keep"


class Fragment(NamedTuple):
    """The rows of one file, or of consecutive files that have the same schema.

    Attributes:
        decimal_mark: The mark of the numbers in columns that are still text.
        batches: The location of `frame` in the spool; empty if it is not spooled or is filtered.
        children: The fragment of each file, if several files were merged.
    """

    path: Path
    frame: pl.LazyFrame
    row_count: int = 0
    decimal_mark: str = "."
    batches: Sequence[SpooledBatch] = ()
    children: Sequence[Fragment] = ()

    def has_column(self, name: str) -> bool:
        return name in self.frame.collect_schema()

    def get_dtype(self, name: str) -> pl.DataType:
        return self.frame.collect_schema()[name]

    def select_text(self, name: str) -> pl.Expr:
        """Select column `name` cast to text, with NaN as null."""
        values = select_column(name)
        if self.get_dtype(name).is_float():
            values = values.fill_nan(None)
        return values.cast(pl.String)


@contextmanager
def add_path_to_errors(path: Path, options: ReadOptions) -> Generator[None]:
    """Convert a read error to a ValueError whose message starts with `path`."""
    try:
        yield
    except UnicodeError:
        raise ValueError(
            f"{path}: cannot decode the text as {options.encoding or 'UTF-8'}; set --encoding, "
            "such as cp1252 or utf-16"
        ) from None
    except JSONDecodeError as error:
        raise ValueError(f"{path}: invalid or truncated JSON: {error}") from None
    except (*_READ_ERRORS, pa.ArrowException) as error:
        raise ValueError(f"{path}: {error}") from None


def read_fragments(
    paths: Sequence[Path], roles: ColumnRoles, context: ReadContext
) -> list[Fragment]:
    """Read `paths` in order, omitting the files that have no rows."""
    options = context.options
    spool = Spool()
    number_parser = NumberParser(options.decimal)
    readers = []
    for path in paths:
        with add_path_to_errors(path, options):
            reader = _FileReader(path, roles, context, spool, number_parser)
            if reader.read_rows():
                readers.append(reader)
    if spool.byte_count:
        pa.default_memory_pool().release_unused()  # Polars cannot reuse Arrow's free memory

    decimal_mark = number_parser.resolve_mark()
    fragments = []
    for reader in readers:
        with add_path_to_errors(reader.path, options):
            fragments.append(reader.build_fragment(decimal_mark))
    fragments = _merge_spooled_fragments(fragments, spool, roles, decimal_mark)
    if options.na:
        return [_replace_na_markers(fragment, options.na) for fragment in fragments]
    return fragments


class _FileReader:
    """Reads one file. Its fragment is built later, when the decimal mark of all files is known."""

    def __init__(
        self,
        path: Path,
        roles: ColumnRoles,
        context: ReadContext,
        spool: Spool,
        number_parser: NumberParser,
    ) -> None:
        self.path = path
        self._roles = roles
        self._context = context
        self._spool = spool
        self._suffix = formats.detect_suffix(path)
        is_json = self._suffix in formats.JSON_SUFFIXES
        self._number_parser = NumberParser(".") if is_json else number_parser
        self._partition_values = get_partition_values(path, roles)
        if context.directory_column is not None:
            self._partition_values.setdefault(context.directory_column, path.absolute().parent.name)
        self._is_spreadsheet = self._suffix in formats.SPREADSHEET_SUFFIXES
        detects_totals = self._is_spreadsheet and context.options.total_rows != "keep"
        self._total_rows = TotalRowDetector(roles.numbers) if detects_totals else None
        self._batches: list[SpooledBatch] = []
        self._scan: pl.LazyFrame | None = None
        self._row_count = 0

    def read_rows(self) -> int:
        """Spool or scan the file, and return its row count."""
        contents = formats.open_file(
            self.path,
            self._suffix,
            self._roles,
            self._context.options,
            self._number_parser,
            self._context.detects_total_nodes,
        )
        if isinstance(contents, pl.LazyFrame):
            # Counted before the row index is added, so that only the metadata is read.
            self._row_count = int(contents.select(pl.len()).collect().item())
            self._scan = self._convert_scan(contents)
            return self._row_count
        for table in contents:
            if self._is_spreadsheet:
                table = _drop_empty_rows(table)
            if len(table):
                self._batches.append(self._spool.write_batch(self._convert_batch(table)))
                self._row_count += len(table)
        if self._total_rows is not None and self._row_count:
            self._total_rows.finish()
        return self._row_count

    def build_fragment(self, decimal_mark: str) -> Fragment:
        """Return the rows of the file, after applying `--total-rows`."""
        all_rows = self._scan
        if all_rows is None:
            all_rows = self._spool.scan_batches(self._batches, self._roles.numbers, decimal_mark)
        frame = all_rows
        policy = self._context.options.total_rows
        if self._total_rows is not None:
            frame = self._total_rows.apply_policy(frame, policy)
        if self._context.detects_total_nodes:
            frame = apply_total_node_policy(frame, policy)
        label_mark = decimal_mark if self._suffix in formats.DELIMITED_SUFFIXES else "."
        batches = self._batches if frame is all_rows else []
        return Fragment(self.path, frame, self._row_count, label_mark, batches)

    def _convert_scan(self, frame: pl.LazyFrame) -> pl.LazyFrame:
        """Add the auxiliary and partition columns to a Parquet or Arrow file."""
        frame = frame.with_row_index(ROW_NUMBER, 1).with_columns(
            pl.lit(value, pl.String).alias(name)
            for name, value in self._partition_values.items()
            if name not in frame.collect_schema()
        )
        if self._context.detects_total_nodes:
            frame = frame.with_columns(is_total_node(self.path))
        if self._context.labels is not None:  # its labels must match those of the text files
            for name, dtype in frame.collect_schema().items():
                if name in self._roles.labels and dtype in (pl.String, pl.Categorical, pl.Enum):
                    text = select_column(name).cast(pl.String)
                    distinct = frame.select(text).unique().collect(engine="streaming")
                    self._normalize_texts(name, distinct.to_series().sort())
                    frame = frame.with_columns(normalize_text(text).alias(name))
        return frame.drop(pl.selectors.starts_with(UNREQUESTED_PREFIX))

    def _convert_batch(self, table: pa.Table) -> pa.Table:
        """Parse the numbers, encode the other text, and drop the columns without a role."""
        for name, value in self._partition_values.items():
            if name not in table.column_names:
                table = table.append_column(
                    name, pa.repeat(pa.scalar(value, pa.string()), len(table))
                )
        text_names = [
            field.name
            for field in table.schema
            if field.name in self._roles.columns and field.type in (pa.string(), pa.large_string())
        ]
        number_names = [name for name in text_names if name in self._roles.numbers]
        columns = dict(zip(table.column_names, table.columns, strict=True))
        columns |= self._parse_numbers(table, number_names)
        if self._total_rows is not None:
            self._total_rows.add_batch(pa.table(columns))
        if self._context.detects_total_nodes:
            is_node = is_total_node(self.path)
            columns[IS_TOTAL_NODE] = (
                pl.DataFrame(table).with_columns(is_node)[IS_TOTAL_NODE].to_arrow()
            )
        for name in text_names:
            if name in number_names:
                columns.pop(TYPED_PREFIX + name, None)
            else:
                columns[name] = self._encode_texts(name, columns[name])
        names = [name for name in columns if not name.startswith(UNREQUESTED_PREFIX)]
        return pa.table({name: columns[name] for name in names})

    def _parse_numbers(self, table: pa.Table, names: Sequence[str]) -> dict[str, pa.ChunkedArray]:
        if names and self._context.options.na:
            cells = pl.DataFrame(table.select([ROW_NUMBER, *names]))
            texts = pl.exclude(ROW_NUMBER)
            is_marker = texts.str.strip_chars().is_in(list(self._context.options.na))
            unmarked = cells.with_columns(pl.when(~is_marker).then(texts)).to_arrow()
            unmarked = unmarked.replace_schema_metadata(table.schema.metadata)
        else:
            unmarked = table
        columns = self._number_parser.parse_columns(unmarked, names, self.path)
        for name in names:
            if TYPED_PREFIX + name in table.column_names:
                # A workbook is one batch, so a mark that is still ambiguous is resolved now.
                values = pl.Series(columns[name])
                if values.dtype == pl.String:
                    mark = self._number_parser.known_mark = self._number_parser.resolve_mark()
                    values = pl.select(parse_number(pl.lit(values), mark)).to_series()
                typed_values = pl.Series(table[TYPED_PREFIX + name]).cast(pl.Float64)
                columns[name] = typed_values.fill_null(values).to_arrow()
        return columns

    def _encode_texts(self, name: str, texts: pa.ChunkedArray) -> pa.DictionaryArray:
        """Dictionary-encode `texts`, so that each distinct text is normalized and stored once."""
        encoded = texts.combine_chunks().dictionary_encode()
        distinct = self._normalize_texts(name, pl.Series(encoded.dictionary))
        return pa.DictionaryArray.from_arrays(encoded.indices, distinct.to_arrow(), safe=False)

    def _normalize_texts(self, name: str, texts: pl.Series) -> pl.Series:
        """Normalize the distinct `texts` of column `name`, and register them if they are labels."""
        labels = self._context.labels
        if labels is None:
            return texts
        text = normalize_text(pl.first())
        if markers := self._context.options.na:
            text = pl.when(~text.is_in(list(markers))).then(text)
        texts = texts.to_frame("text").select(text).to_series()
        if name in self._roles.labels and name not in self._roles.times:
            labels.add_labels(name, texts)
        return texts


def _drop_empty_rows(table: pa.Table) -> pa.Table:
    columns = table.drop_columns(ROW_NUMBER).columns
    if any(column.type == pa.float64() and column.null_count == 0 for column in columns):
        return table
    is_empty = pl.repeat(True, len(table), eager=True)
    for values in map(pl.Series, columns):
        if values.dtype == pl.String:
            is_empty &= values.str.strip_chars().fill_null("") == ""
        else:
            is_empty &= values.is_null()
        if not is_empty.any():
            return table
    return table.filter((~is_empty).to_arrow())


def _merge_spooled_fragments(
    fragments: Sequence[Fragment], spool: Spool, roles: ColumnRoles, decimal_mark: str
) -> list[Fragment]:
    """Merge consecutive compatible fragments, since each scan of the spool occupies a thread."""

    def get_merge_key(fragment: Fragment) -> tuple[bool, str, pl.Schema]:
        return bool(fragment.batches), fragment.decimal_mark, fragment.frame.collect_schema()

    merged = []
    for (is_spooled, label_mark, _), group in groupby(fragments, get_merge_key):
        children = list(group)
        if not is_spooled or len(children) == 1:
            merged += children
            continue
        batches = [batch for child in children for batch in child.batches]
        row_count = sum(child.row_count for child in children)
        frame = spool.scan_batches(batches, roles.numbers, decimal_mark)
        merged.append(Fragment(children[0].path, frame, row_count, label_mark, batches, children))
    return merged


def _replace_na_markers(fragment: Fragment, markers: Sequence[str]) -> Fragment:
    """Replace `markers` with null. Numbers are compared by value, so -999 matches -999.0."""
    marker_texts = pl.lit(pl.Series(markers, dtype=pl.String))
    marker_values = pl.select(parse_number(marker_texts, fragment.decimal_mark)).to_series()
    frame = fragment.frame
    for name, dtype in frame.drop(ROW_NUMBER).collect_schema().items():
        values = select_column(name)
        if dtype.is_numeric():
            float_dtype = dtype if dtype.is_float() else pl.Float64
            numbers = marker_values.cast(float_dtype).drop_nulls()
            is_marker = values.cast(float_dtype).is_in(numbers.implode())
        elif dtype in (pl.String, pl.Categorical):
            is_marker = values.cast(pl.String).is_in(list(markers))
        else:
            continue
        frame = frame.with_columns(pl.when(~is_marker).then(values))
    return fragment._replace(frame=frame)
