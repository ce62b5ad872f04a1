"""Times eight metrics on PostgreSQL, against hand-written SQL and against scoring in pandas.

python -m tests.benchmarks.warehouse [part of a contender's name ...]
"""

import sys
import time

import ibis
import numpy as np
import pandas as pd

import frame_metrics as fm
from tests.benchmarks.timing import CORE_METRICS, scale_size
from tests.postgres_server import run_postgres

REPEAT_COUNT = 2

CREATE_SQL = """
CREATE UNLOGGED TABLE predictions AS
SELECT k, y, y * (0.7 + 0.6 * random()) AS p
FROM (SELECT i % 100 AS k, exp(3 * random()) AS y FROM generate_series(1, {}) AS i) AS actuals
"""
# NaN and null are missing. Zero denominators and constant actuals are guarded.
HAND_WRITTEN_SQL = """
SELECT k, count(y) AS n, count(*) - count(y) AS n_missing,
  avg((abs(p - y) <= 0.2000000000000009 * abs(y))::int) AS a20,
  sqrt(avg((p - y) * (p - y))) AS rmse,
  avg(abs(p - y)) AS mae,
  nullif(avg(CASE WHEN y = 0 THEN 'NaN' ELSE abs((p - y) / y) END), 'NaN') AS mape,
  avg(CASE WHEN y = 0 AND p = 0 THEN 0 ELSE 2 * abs(p - y) / (abs(y) + abs(p)) END) AS smape,
  avg(abs(p - y)) / nullif(avg(abs(y)), 0) AS wmape,
  avg(p - y) AS bias,
  CASE WHEN max(y) > min(y) THEN 1 - avg((p - y) * (p - y)) / var_pop(y) END AS r2
FROM (
  SELECT k, CASE WHEN y <> 'NaN' AND p <> 'NaN' THEN y END AS y,
    CASE WHEN y <> 'NaN' THEN nullif(p, 'NaN') END AS p
  FROM predictions
) AS complete_rows
GROUP BY k ORDER BY k
"""


def score_frame(frame):
    return fm.regmetrics(frame).evaluate("y", "p", by="k", metrics=CORE_METRICS)


def run_sql(connection, sql):
    with connection.begin() as cursor:
        cursor.execute(sql)
        return pd.DataFrame(cursor.fetchall(), columns=[item.name for item in cursor.description])


def main():
    row_count = scale_size(5_000_000)
    with run_postgres() as url:
        connection = ibis.connect(url)
        with connection.begin() as cursor:
            cursor.execute(CREATE_SQL.format(row_count))
            cursor.execute("ANALYZE predictions")
        table = connection.table("predictions")
        methods = {
            "frame-metrics on the Ibis table": lambda: score_frame(table).to_pandas(),
            "Hand-written SQL": lambda: run_sql(connection, HAND_WRITTEN_SQL),
            "Fetch to pandas, then frame-metrics": lambda: score_frame(
                run_sql(connection, "SELECT * FROM predictions")
            ),
        }
        print(f"| {row_count:,} rows | Seconds |\n|---|--:|")
        expected = None
        for name, compute_scores in methods.items():
            if not any(part in name for part in sys.argv[1:] or [""]):
                continue
            durations = []
            for _ in range(REPEAT_COUNT):
                start = time.perf_counter()
                scores = compute_scores()
                durations.append(time.perf_counter() - start)
            values = scores[CORE_METRICS].to_numpy(float)
            expected = values if expected is None else expected
            np.testing.assert_allclose(values, expected, rtol=1e-6)
            print(f"| {name} | {min(durations):.2f} |", flush=True)


if __name__ == "__main__":
    main()
