"""Delimited text: every dialect gives the same scores, and a corrupt row is an error."""

import json
from pathlib import Path

import polars as pl
import pytest

from frame_metrics.io import delimited, files

pytestmark = pytest.mark.usefixtures("input_size")

CLEAN = "y,p,k,date\n1000.5,1002,NA,2024-01-13\n20,,007,2024-02-01\n30,31.5,007,2024-02-02\n"
KEYS = "--by k --time date --every 1mo"
EXPECTED_ROWS = [
    ("overall", "all", 1.5, 2, 1),
    ("k", "007", 1.5, 1, 1),
    ("k", "NA", 1.5, 1, 0),
    ("date (1mo)", "2024-01-01", 1.5, 1, 0),
    ("date (1mo)", "2024-02-01", 1.5, 1, 1),
]
VALID_ROWS = "a,1,2\n" * 100
LONG_FILE = "g,y,p\n" + VALID_ROWS


def replace_dates(*dates):
    text = CLEAN
    for iso_date, date in zip(("2024-01-13", "2024-02-01", "2024-02-02"), dates, strict=True):
        text = text.replace(iso_date, date)
    return text


@pytest.fixture
def score_file(run_report):
    """Score a variant of `CLEAN`, and return the rows of the table or the error message."""

    def score(content, options="", *, name="in.csv"):
        contents = {} if content is None else {name: content}
        result = run_report(f"{name} {KEYS} {options} -o out.json", contents)
        if isinstance(result, str):
            return result
        fields = ("dimension", "segment", "value", "n", "n_missing")
        table = json.loads(Path("out.json").read_bytes())["table"]
        return [tuple(row[field] for field in fields) for row in table]

    return score


DIALECTS = {
    "clean": CLEAN,
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ",").replace("1000", "1.000"),
    "thousands": CLEAN.replace("1000.5", '"1,000.5"'),
    "header": CLEAN.replace("y,p,k,date", " Y , P,K ,Date"),
    "spaces after commas": CLEAN.replace(",", ", "),
    "empty rows": CLEAN.replace("\n20", "\n\n,,,\n20") + "\n\n",
    "title": 'Nightly "run", 5 May\n\n' + CLEAN,
    "NA": CLEAN.replace("20,,", "20,NA,"),
    "#N/A": CLEAN.replace("20,,", "20, #N/A ,"),
    "day first": replace_dates("13/01/2024", "01/02/2024", "02/02/2024"),
    "month first": replace_dates("1/13/24", "2/1/24", "2/2/24"),
    "month names": replace_dates("13 Jan 2024", '"February 1, 2024"', "2-Feb-24"),
    "compact": replace_dates("20240113", "20240201", "20240202"),
    "times": replace_dates("2024-01-13T08:00:00Z", "2024-02-01T00:30:00+01:00", "2024/02/02 10:00"),
}


@pytest.mark.parametrize("content", DIALECTS.values(), ids=DIALECTS)
def test_report_gives_same_scores_for_each_dialect(score_file, content):
    assert score_file(content) == EXPECTED_ROWS


@pytest.mark.parametrize("marker", ["NA", "n/a", "NaN", "NULL", "None", "<NA>", "NaT", "\\N", " "])
def test_report_matches_missing_marker_against_whole_cell(score_file, marker):
    assert score_file(CLEAN.replace("20,,", f"20,{marker},")) == EXPECTED_ROWS
    assert "is not a number" in score_file(CLEAN.replace("20,,", f"20,x{marker},"))
    assert "is not a number" in score_file(CLEAN.replace("20,,", f"20,{marker}x,"))


@pytest.mark.slow
def test_report_reads_fraction_after_many_integers(score_file):
    rows = [{"y": 1, "p": 1, "k": "a", "date": "2024-01-01"}] * 4999
    rows.append(rows[0] | {"p": 1.5})
    csv_text = pl.DataFrame(rows, infer_schema_length=None).write_csv().replace("1.0", "1")
    json_text = "\n".join(map(json.dumps, rows))
    assert score_file(csv_text)[0][2] == 0.0001
    assert score_file(json_text, name="in.jsonl")[0][2] == 0.0001


@pytest.mark.parametrize(
    ("content", "option", "value"),
    [
        (replace_dates("03/01/2024", "01/02/2024", "02/02/2024"), "--date-format", "%d/%m/%Y"),
        (CLEAN.replace("\n", ",é\n").encode("cp1252"), "--encoding", "cp1252"),
        (CLEAN.encode("utf-16"), "--encoding", "utf-16"),
        (
            "y;p;k;date\n1.000;1.003;NA;2024-01-13\n20;;007;2024-02-01\n30;30;007;2024-02-02\n",
            "--decimal",
            ",",
        ),
    ],
    ids=["date order", "cp1252", "utf-16", "decimal mark"],
)
def test_report_names_option_that_resolves_ambiguity(score_file, content, option, value):
    assert f"set {option}" in score_file(content)
    assert score_file(content, f"{option} {value}")[0] == EXPECTED_ROWS[0]


@pytest.mark.parametrize(
    ("content", "fragment"),
    [
        (CLEAN.replace("31.5", "about 30"), "'about 30' in column 'p', row 4, is not a number"),
        ("title\n" + CLEAN.replace("\n30", "\n\n#DIV/0!"), "'#DIV/0!' in column 'y', row 6"),
        (CLEAN.replace("02-02", "02-30"), "'2024-02-30' in column 'date', row 4, is not a date"),
        (CLEAN.replace("1000.5", "1,000.5"), "row 2 has more cells"),
        (CLEAN.replace("date", "dates"), "did you mean 'dates'"),
        (CLEAN.replace("k,", "p,"), "more than one column is named 'p'"),
        ("", "the file is empty"),
        (None, "no file matches in.csv"),
    ],
    ids=range(8),
)
def test_report_describes_invalid_input_in_one_line(score_file, content, fragment):
    assert fragment in score_file(content)


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "jsonl", "xlsx"])
def test_report_reads_other_formats_like_csv(score_file, suffix):
    if suffix == "xlsx":
        pytest.importorskip("openpyxl")
    writer = {"arrow": "ipc", "jsonl": "ndjson", "xlsx": "excel"}.get(suffix, suffix)
    frame = pl.read_csv(CLEAN.encode(), try_parse_dates=True)
    for index, rows in enumerate((frame[:1], frame[1:])):
        getattr(rows, f"write_{writer}")(f"part{index}.{suffix}")
    assert score_file(None, name=f"part*.{suffix}") == EXPECTED_ROWS
    assert score_file(b"not that format", name=f"broken.{suffix}").startswith("error: ")


def test_report_reads_quotes_inside_cell_as_text(run_report):
    text = 'y,p,g\n1,3,TV 55"\n1,5,a "b" c\n1,2,"two\nlines, ""x"""\n'
    assert run_report("a.csv --by g", {"a.csv": text}) == {
        "all": pytest.approx(7 / 3),
        'TV 55"': 2,
        'a "b" c': 4,
        json.dumps('two\nlines, "x"'): 1,
    }


@pytest.mark.parametrize(
    ("content", "fragment"),
    [
        (LONG_FILE + "1,2\na,1,2\n", "a.csv: row 102 has fewer cells"),
        (LONG_FILE + "a,1,200,950\n", "row 102 has more cells"),
        (LONG_FILE + "a", "row 102 has fewer cells"),
        (LONG_FILE + 'a,1,"2', "row 102"),
        ('y,p,g\n1,2,a\n1,2,"b\n1,2,c\n', "row 3 has a quote"),
        ('y,p,g\n1,2,a\n1,2,"New Y', "row 3 has a quote that is never closed"),
        ('y,p,g\n1,2,a\n1,2,"b\n1,2,c\n1,2,"d\n', "row 3 has a quote that is closed in a later"),
        ('g,y,p\n"a,1,2\nTV 55",1,2\n', "row 2 has a quote that is closed in a later"),
        ('"y" "p"\n"1" 5 6\n"2" 7 8\n', "row.names=FALSE"),
        ("title\n" + LONG_FILE + " \n\n \n,\na,x,2\n", "'x' in column 'y', row 107"),
        (LONG_FILE + "a,1,2.5\n" + VALID_ROWS + 'a,1,"2,5"\n', "'2,5' in column 'p', row 203"),
        (LONG_FILE + 'a,1,"1,234"\n', "row 102, has an ambiguous decimal mark"),
        ("y,p\n", "only a header"),
    ],
    ids=range(13),
)
def test_report_names_row_of_corrupt_file(run_report, content, fragment):
    assert fragment in run_report("a.csv", {"a.csv": content})


def test_report_rejects_two_names_for_one_column(run_report):
    assert "both match 'y'" in run_report("a.csv --predicted y_", {"a.csv": "y,p\n10,50\n"})


def test_report_limits_column_count(run_report, monkeypatch):
    monkeypatch.setattr(delimited, "MAX_COLUMNS", 2)
    assert "more than 2 columns" in run_report("a.csv", {"a.csv": LONG_FILE})


def test_report_limits_line_length(run_report):
    content = "y,p\n1," + "2" * (files.MAX_LINE_LENGTH + (2 << 20))
    assert "limit of 16 MB" in run_report("a.csv", {"a.csv": content})


@pytest.mark.parametrize(
    ("option", "value"), [("--delimiter", "ab"), ("--delimiter", "é"), ("--encoding", "base64")]
)
def test_report_rejects_invalid_read_option(run_report, option, value):
    assert f"{option} {value!r}" in run_report(f"a.csv {option} {value}", {"a.csv": LONG_FILE})


@pytest.mark.parametrize(
    "content", ["y;p\n1;3;\n\n1;3; \n", "y;p;\n1;3\n1;3\n", 'y,p\n"1","3",\n', "y|p|\n1|3|\n"]
)
def test_report_accepts_trailing_delimiter(run_report, content):
    assert run_report("a.csv", {"a.csv": content}) == {"all": 2}


@pytest.mark.parametrize(("row", "fragment"), [("7,1,3", "has more"), ("1,3", "has fewer")])
def test_report_requires_trailing_delimiter_on_every_row(run_report, row, fragment):
    content = "y,p\n" + "1,3,\n" * 100 + row
    assert f"row 102 {fragment}" in run_report("a.csv", {"a.csv": content})


def test_report_names_blank_header_cell_like_pandas(run_report):
    content = ",,y,p\nx,2023-05-31,0,1\nx,2023-06-01,0,3\n"
    scores = run_report("a.csv --time 'Unnamed: 1' --every 1mo", {"a.csv": content})
    assert scores == {"all": 2, "2023-05-01": 1, "2023-06-01": 3}


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("number", ["2,500,000", "2.500.000", "25,00,000", "2 500 000"])
def test_report_reads_several_thousands_separators(run_report, delimiter, number):
    content = f'y{delimiter}p\n0{delimiter}"{number}"\n'
    assert run_report("a.csv", {"a.csv": content}) == {"all": 2_500_000}


@pytest.mark.parametrize(
    ("ambiguous", "decisive", "value"),
    [("2.500", "2.500,0", 2500), ("2.500", "2.5", 2.5), ("2,500", "2500.0", 2500)],
)
def test_report_takes_decimal_mark_from_any_row_of_any_file(run_report, ambiguous, decisive, value):
    rows = "y\tp\n" + f"0\t{ambiguous}\n" * 100
    contents = {"a.tsv": rows, "b.tsv": f"y\tp\n0\t{decisive}\n", "c.tsv": f"{rows}0\t{decisive}\n"}
    for inputs in ("a.tsv b.tsv", "b.tsv a.tsv", "c.tsv"):
        assert run_report(inputs, contents) == {"all": value}


def test_report_rejects_files_with_different_decimal_marks(run_report):
    message = run_report("a.csv b.csv", {"a.csv": "y,p\n1,2.5\n", "b.csv": "y;p\n1;2,5\n"})
    assert "b.csv: '2,5' in column 'p', row 2" in message
    assert "'2.5' in a.csv" in message


@pytest.mark.parametrize("line_ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("row", ['0,{},"é\n\n""b""\nc"\n', '"é\n\nc",0,{}\n'])
def test_report_reads_multiline_cells_across_blocks(run_report, line_ending, row):
    header = "y,p,g\n" if row.startswith("0") else "g,y,p\n"
    content = header + "".join(map(row.format, range(101)))
    assert run_report("a.csv", {"a.csv": content.replace("\n", line_ending)}) == {"all": 50}
    invalid = (content + row.format("x")).replace("\n", line_ending)
    assert "column 'p', row 103" in run_report("a.csv", {"a.csv": invalid})


def test_report_rejects_invalid_utf8_in_late_row(run_report):
    content = (LONG_FILE + "é,1,2\n").encode("cp1252")
    assert "set --encoding" in run_report("a.csv", {"a.csv": content})
