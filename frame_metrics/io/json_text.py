"""Reads JSON documents and JSON Lines as batches, in which labels keep their text."""

import json
from collections.abc import Collection, Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import polars as pl
lazy import pandas as pd
lazy import pyarrow as pa
lazy import pyarrow.json as arrow_json

from frame_metrics.errors import require_distinct
from frame_metrics.io.columns import ROW_NUMBER, ColumnRoles, add_unrequested_columns
from frame_metrics.io.files import STANDARD_INPUT, read_line_blocks
from frame_metrics.io.options import ReadOptions

type _Record = dict[str, object]

# Numbers keep their text, so that a label such as 1.10 is preserved. NaN decodes to None.
_DECODER = json.JSONDecoder(
    parse_float=str, parse_int=str, parse_constant={"Infinity": "inf", "-Infinity": "-inf"}.get
)


def read_json(
    path: Path,
    roles: ColumnRoles,
    partition_columns: Collection[str],
    options: ReadOptions,
    includes_unrequested: bool,
) -> Iterator[pa.Table]:
    """Yield one batch for a JSON document, or one batch per block of JSON Lines."""
    allows_document = path == STANDARD_INPUT or ".json" in map(str.lower, path.suffixes[-2:])
    encoded_blocks = read_line_blocks(path, options.encoding, limit_line_length=not allows_document)
    blocks: Iterator[str] = map(bytes.decode, encoded_blocks)
    first_block = next(blocks, "").lstrip()
    records: list[_Record] = []
    inferred_schema = None
    if allows_document and first_block and not _is_json_lines(first_block):
        records = _convert_to_records(_DECODER.decode("".join([first_block, *blocks])))
    elif (first_table := _parse_with_arrow(first_block)) is not None:
        inferred_schema = first_table.schema
    else:
        records = _parse_lines(first_block, first_row_number=1)
    fields = list(dict.fromkeys(chain.from_iterable(records)))
    if inferred_schema is not None:
        fields = inferred_schema.names
    if not fields and next(blocks, None) is None:
        return

    names_by_index = roles.match_header(fields, partition_columns)
    if includes_unrequested:
        names_by_index = add_unrequested_columns(names_by_index, len(fields))
    names_by_field = {fields[index]: name for index, name in names_by_index.items()}
    schema = None
    if inferred_schema is None:
        yield _build_batch(records, names_by_field, first_row_number=1)
    else:
        schema = _select_lossless_types(inferred_schema, names_by_field, roles.numbers)
        blocks = chain([first_block], blocks)
    row_count = len(records)
    for block in blocks:
        batch = _read_block(block, schema, names_by_field, row_count + 1)
        yield batch
        row_count += len(batch)


def _read_block(
    block: str, schema: pa.Schema | None, names_by_field: dict[str, str], first_row_number: int
) -> pa.Table:
    """Parse with Arrow, or else with the slower parser that reads any value and names a bad row."""
    table = None if schema is None else _parse_with_arrow(block, schema)
    if table is None:
        return _build_batch(_parse_lines(block, first_row_number), names_by_field, first_row_number)
    frame = pl.DataFrame(table.rename_columns(list(names_by_field.values())))
    return frame.cast({pl.Int64: pl.String}).with_row_index(ROW_NUMBER, first_row_number).to_arrow()


def _parse_with_arrow(block: str, schema: pa.Schema | None = None) -> pa.Table | None:
    """Return None unless each line is one object whose values have the types of `schema`."""
    options = arrow_json.ParseOptions(
        explicit_schema=schema, unexpected_field_behavior="infer" if schema is None else "ignore"
    )
    try:
        table = arrow_json.read_json(pa.BufferReader(block.encode()), parse_options=options)
    except pa.ArrowException:
        return None
    return table if len(table) == block.count("\n") else None


def _select_lossless_types(
    inferred_schema: pa.Schema, names_by_field: dict[str, str], number_columns: Collection[str]
) -> pa.Schema | None:
    """Return the type to parse each field as, or None if a label such as 1.10 would change."""
    types = {}
    for field, name in names_by_field.items():
        inferred_type = inferred_schema.field(field).type
        if inferred_type == pa.string() or pa.types.is_timestamp(inferred_type):
            types[field] = pa.string()
        elif name in number_columns:
            types[field] = pa.float64()
        elif inferred_type in (pa.int64(), pa.null()):
            types[field] = pa.int64() if inferred_type == pa.int64() else pa.string()
        else:
            return None
    return pa.schema(types)


def _is_json_lines(text: str) -> bool:
    first_line, _, remainder = text.partition("\n")
    return first_line.rstrip().endswith("}") and remainder.lstrip().startswith("{")


def _parse_lines(block: str, first_row_number: int) -> list[_Record]:
    records = []
    lines = filter(None, map(str.strip, block.split("\n")))
    for row_number, line in enumerate(lines, first_row_number):
        try:
            record, length = _DECODER.raw_decode(line)
        except json.JSONDecodeError:
            record, length = None, 0
        if length < len(line) or not isinstance(record, dict):
            raise ValueError(f"row {row_number} is not one complete JSON object")
        records.append(record)
    return records


def _convert_to_records(document: object) -> list[_Record]:
    """Convert decoded records, columns, or pandas' "split" or "table" layout to records."""
    if isinstance(document, dict) and isinstance(document.get("data"), list):
        column_names = document.get("columns")
        if column_names or "schema" in document or len(document) == 1:
            document = pd.DataFrame(document["data"], columns=column_names, dtype=object)
    cells: pd.DataFrame = pd.DataFrame(document, dtype=object)  # type: ignore[call-overload]
    fields = list(map(str, cells.columns))
    require_distinct([*fields], "more than one column is named {}; rename the duplicates")
    rows = np.where(cells.isna(), np.array(None), cells.to_numpy(object)).tolist()
    return [dict(zip(fields, row, strict=True)) for row in rows]


def _build_batch(
    records: list[_Record], names_by_field: dict[str, str], first_row_number: int
) -> pa.Table:
    columns = {}
    for field, name in names_by_field.items():
        values = [record.get(field) for record in records]
        texts = [
            value if value is None or isinstance(value, str) else json.dumps(value)
            for value in values
        ]
        columns[name] = pl.Series(texts, dtype=pl.String)
    return pl.DataFrame(columns).with_row_index(ROW_NUMBER, first_row_number).to_arrow()
