"""File formats, standard input, directories and patterns."""

import gzip
import io
import json
import sys
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest

pytestmark = pytest.mark.usefixtures("input_size")


def create_arrow_stream(table=None):
    if table is None:
        table = pa.table({"y": [1, 1], "p": [2, 4]})
    sink = io.BytesIO()
    with pa.ipc.new_stream(sink, table.schema) as stream:
        stream.write_table(table, max_chunksize=1)
    return sink.getvalue()


# Each has an MAE of 2.
UNCOMPRESSED_FILES = [
    ("a.csv", '"","y","p"\n"1",1,2\n"2",1,4'),
    ("a.txt", "# y against p\n   y    p\n 1.0    2 \n\n   1    4\n"),
    ("a.json", '[{"y": 1, "p": 2},\n{"y": 1, "p": "4"}, {"y": 1}]'),
    ("a.json", '{"y": [1, 1, 1], "p": [2, 4.0, NaN]}'),
    ("a.json", '{"y": {"0": 1, "1": 1}, "p": {"1": 2, "0": 4}}'),
    ("a.json", '{"columns": ["y", "p"], "index": [0, 1], "data": [[1, 2], [1, 4]]}'),
    ("a.json", '{"y": 1, "p": 2}\n{"y": 1, "p": 4}'),
    ("a.jsonl", '{"y":1,"p":2}\n{"y":1,"p":NaN}\n\n{"y":1,"p":4}\n' * 20 + '{"y":1,"p":3}\n' * 40),
    ("a.arrow", create_arrow_stream()),
]
FILES = [*UNCOMPRESSED_FILES, ("a.csv.gz", gzip.compress(b"y,p\n1,2\n1,4\n"))]


@pytest.mark.parametrize(("name", "content"), FILES, ids=range(len(FILES)))
def test_report_reads_each_format(run_report, name, content):
    assert run_report(name, {name: content}) == {"all": 2}


@pytest.mark.parametrize(
    "content", [content for _, content in UNCOMPRESSED_FILES], ids=range(len(UNCOMPRESSED_FILES))
)
def test_report_detects_format_of_standard_input(run_report, monkeypatch, content):
    data = content if isinstance(content, bytes) else content.encode()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(data))))
    assert run_report("-") == {"all": 2}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv.gz", gzip.compress(b"g,y,p\n" + b"a,1,2\n" * 100)[:-12]),
        ("a.jsonl", '{"y":1,"p":2}\n' * 50 + '{"y":1,"p'),
        ("a.json", '[{"y":1,"p":2},{"y":1'),
        ("a.json", '{"y":[1,2],"p":[2]}'),
        ("a.arrows", create_arrow_stream()[:-12]),
    ],
    ids=range(5),
)
def test_report_rejects_truncated_file(run_report, name, content):
    assert run_report(name, {name: content}).startswith(f"error: {name}: ")


def test_report_reads_existing_name_with_brackets_literally(run_report):
    contents = {"a1.jsonl": '{"y":1,"p":101}\n', "a[1].jsonl": '{"y":1,"p":2}\n'}
    assert run_report("a[1].jsonl", contents) == {"all": 1}


def test_report_reads_partition_columns_from_directories(run_report):
    frame = pd.DataFrame({"y": 1.0, "p": [2.0, 5, 7], "Region": ["n/e", "s", None], "d": 202401})
    frame.to_parquet("runs", partition_cols=["Region", "d"])
    scores = run_report("runs --by region --time d --every 1mo", {"runs/_SUCCESS": ""})
    assert scores == {"all": 11 / 3, "n/e": 1, "s": 4, "(missing)": 6, "2024-01-01": 11 / 3}


def test_report_keeps_json_lines_labels_consistent_across_blocks(run_report):
    lines = [json.dumps({"y": 1, "p": 2, "g": label}) + "\n" for label in [1e-5, 0.1] * 30]
    assert len(run_report("a.jsonl --by g", {"a.jsonl": "".join(lines)})) == 3


def test_report_reads_twenty_digit_number_in_json_lines(run_report):
    line = '{"p":336763.069000000017695,"y":976242.94927188497968,"note":"' + "x" * 70 + '"}\n'
    assert run_report("a.jsonl", {"a.jsonl": line * 9}) == {"all": pytest.approx(639479.880271885)}


@pytest.mark.parametrize("label", ["2.50", "1e3", "true", "12345678901234567890123"])
def test_report_keeps_text_of_json_lines_label_in_every_block(run_report, label):
    lines = f'{{"y":0,"p":1,"g":{label}}}\n{{"y":0,"p":1,"g":"other"}}\n' * 30
    assert set(run_report("a.jsonl --by g", {"a.jsonl": lines})) == {"all", label, "other"}


@pytest.mark.parametrize(
    ("last_line", "expected"),
    [
        ('{"y":0,"p":3,"g":1.10}', {"1.10": 3}),
        ('{"g":"x","p":"3","y":0}', {"x": 3}),
        ('{"y":NaN,"p":3,"g":7}\n\n{"y":0,"p":1,"p":3,"g":"x"}', {"x": 3}),
    ],
)
def test_report_reads_json_lines_whose_types_change(run_report, last_line, expected):
    lines = '{"y":0.5,"p":1.5,"g":7}\n' * 30 + last_line
    result = run_report("a.jsonl --by g", {"a.jsonl": lines})
    assert result == {"all": pytest.approx(33 / 31), "7": 1, **expected}


def test_report_names_json_line_with_two_objects(run_report):
    lines = '{"y":0,"p":1}\n' * 30 + '{"y":0,"p":1}{"y":0,"p":1}\n'
    assert "row 31 " in run_report("a.jsonl", {"a.jsonl": lines})


def test_report_reads_concatenated_streams(run_report):
    table = pa.table({"y": [0, 0], "p": [5, 7]})
    contents = {
        "a.arrows": create_arrow_stream() + create_arrow_stream(table),
        "b.csv.gz": gzip.compress(b"y,p\n0,1\n") + gzip.compress(b"0,7\n"),
    }
    assert run_report("a.arrows", contents) == run_report("b.csv.gz") == {"all": 4}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.arrows", create_arrow_stream() + b"y,p\n1,9\n"),
        ("a.arrows", create_arrow_stream() + create_arrow_stream(pa.table({"y": [1], "p": [0.5]}))),
        ("a.csv.gz", gzip.compress(b"y,p\n1,2\n") + b"1,9\n"),
    ],
    ids=range(3),
)
def test_report_rejects_other_data_after_end_of_stream(run_report, name, content):
    assert run_report(name, {name: content}).startswith(f"error: {name}: ")


@pytest.mark.skipif(sys.platform == "win32", reason="links require a privilege")
def test_report_follows_links_in_directory(run_report):
    contents = {"in/a.csv": "y,p\n0,1\n", "archive/2023/b.csv": "y,p\n0,5\n"}
    assert run_report("in", contents) == {"all": 1}
    Path("in/old").symlink_to("../archive")
    Path("in/cycle").symlink_to(".")
    assert run_report("in") == {"all": 3}
    Path("in/broken.csv").symlink_to("deleted.csv")
    assert "broken.csv" in run_report("in")


def test_report_reads_existing_directory_in_pattern_literally(run_report):
    contents = {
        "v[2]/x/a.csv": "y,p\n0,3\n",
        "v2/x/a.csv": "y,p\n0,9\n",
        "v[2]/job.toml": 'inputs = ["**/*.csv"]',
    }
    assert run_report("v[2]/*/*.csv", contents) == {"all": 3}
    assert run_report("--config v[2]/job.toml") == {"all": 3}


@pytest.mark.parametrize("inputs", ["lake", "lake/t/data", "lake/t/data/*.csv"])
@pytest.mark.parametrize(
    ("log", "table_format"),
    [("_delta_log/0.json", "Delta"), ("metadata/v1.metadata.json", "Iceberg")],
)
def test_report_rejects_table_with_transaction_log(run_report, inputs, log, table_format):
    contents = {f"lake/t/{log}": "{}", "lake/t/data/a.csv": "y,p\n0,1\n"}
    assert f"{table_format} format" in run_report(inputs, contents)
    assert run_report("lake/t/data/a.csv") == {"all": 1}
