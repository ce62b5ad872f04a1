"""The command reads databases, filters by time, and prints SQL."""

import datetime as dt
import json
from urllib.parse import urlsplit

import numpy as np
import polars as pl
import pytest

from frame_metrics.cli.commands import run_command
from tests.interfaces import assert_close, create_postgres_table
from tests.postgres_server import reserve_port

duckdb = pytest.importorskip("duckdb")
pytest.importorskip("ibis")

pytestmark = pytest.mark.slow

COLUMNS = ["--actual", "y", "--predicted", "p"]
TIME_RANGE = ["--time", "day", "--since", "2026-03-02", "--until", "2026-03-04"]


@pytest.fixture(scope="module")
def rows():
    generator = np.random.default_rng(1)
    return pl.DataFrame(
        {
            "y": [np.nan, *generator.integers(0, 9, 59).astype(float)],
            "p": generator.uniform(0, 9, 60),
            'q "2"': generator.integers(0, 9, 60),
            "region": [7, 8, None] * 20,
            "day": [dt.date(2026, 3, 1 + index // 12) for index in range(60)],
        }
    )


@pytest.fixture(scope="module")
def expected_mae(rows):
    return rows.filter(pl.col("day").dt.day().is_in([2, 3])).regmetrics.mae("y", "p")


@pytest.fixture(scope="module")
def table_name(postgres, rows):
    return create_postgres_table(postgres, rows).get_name().rpartition(".")[2]


@pytest.fixture(autouse=True)
def _isolate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FRAME_METRICS_PASSWORD", raising=False)


def compute_mae(*arguments):
    assert run_command(["report", *arguments, *COLUMNS, "-m", "mae", "-o", "out.csv"]) == 0
    return pl.read_csv("out.csv")["value"][0]


def build_sql(capsys, *arguments):
    assert run_command(["sql", *COLUMNS, *arguments]) == 0
    return capsys.readouterr().out


def test_report_reads_postgres_and_stores_no_password(
    postgres_url, table_name, expected_mae, tmp_path, capsys
):
    outputs = ["-o", "out.json", "-o", "out.html", "--every", "1d", "--history", "history"]
    mae = compute_mae(postgres_url, "--table", table_name, *TIME_RANGE, *outputs)
    assert mae == pytest.approx(expected_mae)
    contents = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    contents += [text.encode() for text in capsys.readouterr()]
    assert not any(urlsplit(postgres_url).password.encode() in content for content in contents)


def test_rank_takes_password_from_environment(postgres_url, table_name, monkeypatch, capsys):
    password = urlsplit(postgres_url).password
    monkeypatch.setenv("FRAME_METRICS_PASSWORD", password)
    source = [postgres_url.replace(f":{password}", ""), "--query", f"SELECT * FROM {table_name};"]
    assert run_command(["rank", *source, *COLUMNS, "--predicted", 'q "2"', "-o", "-"]) == 0
    assert len(json.loads(capsys.readouterr().out)) == 2


def test_report_names_cause_of_database_error(postgres_url, capsys):
    wrong_url = postgres_url.replace(urlsplit(postgres_url).password, "hunter2")
    for url, cause in [(postgres_url, "does not exist"), (wrong_url, "authentication failed")]:
        assert run_command(["report", url, "--table", "absent", *COLUMNS]) == 2
        error = capsys.readouterr().err
        assert cause in error
        assert urlsplit(url).password not in error


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("postgresql://user:hunter2@{}/db", "refused"),
        ("postgresql://user@{}/db?password=hunter2", "refused"),
        ("postgresql://user:hunter2/x@{}/db", "percent-encode"),
        ("unknown://user:hunter2@{}/db", "cannot connect"),
        ("postgresql:/user:hunter2@{}/db", "--table"),
    ],
)
def test_report_exits_with_2_for_failed_connection(template, cause, tmp_path, capsys):
    with reserve_port() as port:
        url = template.format(f"127.0.0.1:{port}")
        (tmp_path / "job.toml").write_text(f'input = "{url}"\ntable = "t"')
        for source in ([url, "--table", "t"], ["--config", "job.toml"]):
            assert run_command(["report", *source, *COLUMNS]) == 2
            error = capsys.readouterr().err
            assert cause in error
            assert "hunter2" not in error


def test_report_reads_duckdb_file(rows, expected_mae):
    with duckdb.connect("rows.duckdb") as connection:
        connection.from_arrow(rows.to_arrow()).create("predictions")
    mae = compute_mae("rows.duckdb", "--table", "predictions", *TIME_RANGE)
    assert mae == pytest.approx(expected_mae)
    assert run_command(["report", "rows.duckdb", "--query", "SELECT absent", *COLUMNS]) == 2


@pytest.mark.parametrize(
    "day",
    [
        pl.col("day"),
        pl.col("day").dt.strftime("%Y-%m-%dT23:30:00-05:00"),
        pl.col("day").cast(pl.Datetime).dt.replace_time_zone("Asia/Tokyo"),
    ],
)
def test_report_filters_file_by_local_time(rows, expected_mae, day):
    rows.with_columns(day).write_parquet("rows.parquet")
    assert compute_mae("rows.parquet", *TIME_RANGE) == pytest.approx(expected_mae)


def test_report_skips_partitions_outside_time_range(rows, expected_mae, tmp_path, capsys):
    rows.write_parquet("rows", partition_by="day")
    for day in ("2026-03-01", "2026-03-04"):
        (tmp_path / "rows" / f"day={day}" / "corrupt.parquet").write_text("not Parquet")
    assert compute_mae("rows", *TIME_RANGE) == pytest.approx(expected_mae)
    assert run_command(["report", "rows", *COLUMNS, "--time", "day", "--since", "2027-01-01"]) == 2
    assert "no row" in capsys.readouterr().err


def test_sql_runs_on_postgres_as_dbt_model(postgres, table_name, rows, capsys):
    jinja2 = pytest.importorskip("jinja2")
    metrics = ["wmape", "a20", "r2"]
    model = build_sql(
        capsys,
        *("--dialect", "postgres", "--table", "{{ ref('predictions') }}", "--by", "region"),
        *("--predicted", 'q "2"', "-m", ",".join(metrics)),
    )
    assert model.count("ref('predictions')") == 1
    sql = jinja2.Template(model).render(ref=lambda _: table_name)
    result = pl.read_database(sql, postgres.con)
    expected = rows.regmetrics.evaluate("y", ["p", 'q "2"'], by="region", metrics=metrics)
    assert result.columns == expected.columns
    for name in ["region", "n", "n_missing", *metrics]:
        assert_close(result[name], expected[name])


def test_sql_joins_on_key_of_unknown_type(postgres, table_name, rows, capsys):
    arguments = ["--dialect", "postgres", "--table", table_name, "--by", "region", "-m", "medae"]
    result = pl.read_database(build_sql(capsys, *arguments), postgres.con)
    assert_close(result["medae"], rows.regmetrics.medae("y", "p", by="region")["medae"])


def test_sql_sums_roll_up_to_metrics(postgres, table_name, rows, capsys):
    metrics = ["wmape", "rmse", "r2", "max_error", "a20"]
    sql = build_sql(
        capsys,
        *("--dialect", "postgres", "--table", table_name, "--by", "region,period(day,1d)"),
        *("--sums", "-m", ",".join(metrics)),
    )
    lines = sql.splitlines()[1 : 1 + len(metrics)]
    expressions = ", ".join(line.partition(" = ")[2] for line in lines)
    roll_up = f"SELECT {expressions} FROM ({sql}) AS sums GROUP BY region ORDER BY region"
    with postgres.begin() as cursor:
        result = cursor.execute(roll_up).fetchall()
    expected = rows.regmetrics.evaluate("y", "p", by="region", metrics=metrics)
    assert_close(np.ravel(result), expected.select(metrics).to_numpy().ravel())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--table", "t", "--sums", "-m", "medae"], "medae"),
        (["--table", "t", "-m", "spearman"], "spearman"),
        (["--table", "t; DROP TABLE t"], "not a table name"),
        (["--table", "t", "--type", "absent=int64"], "absent"),
    ],
)
def test_sql_exits_with_2_for_unsupported_arguments(arguments, message, capsys):
    assert run_command(["sql", "--dialect", "bigquery", *COLUMNS, *arguments]) == 2
    assert message in capsys.readouterr().err
