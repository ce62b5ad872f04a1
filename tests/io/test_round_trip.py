"""Random tables keep their scores through each writer."""

import csv
import datetime as dt
import random
from pathlib import Path

import pandas as pd
import pytest

from frame_metrics.evaluation.labels import format_key

LABELS = [
    "a",
    "b c",
    'TV 55"',
    '"x',
    "1,5",
    "x;y",
    "t\tu",
    "é東",
    "NA",
    "007",
    "l\nm",
    "Total",
    "#",
]


def create_random_table(generator):
    row_count = generator.randint(1, 60)
    scale = 10.0 ** generator.randint(-3, 8)
    rows = range(row_count)
    columns = {
        "y": [generator.gauss(0, scale) for _ in rows],
        "p": [
            None if generator.random() < 0.1 else round(generator.gauss(0, scale), 4) for _ in rows
        ],
        "g": generator.choices(LABELS, k=row_count),
        "note": generator.choices([*LABELS, None], k=row_count),
        "t": [dt.datetime(2024, generator.randint(1, 3), generator.randint(1, 28)) for _ in rows],
    }
    shuffled_names = generator.sample(list(columns), len(columns))
    return pd.DataFrame({name: columns[name] for name in shuffled_names}, dtype=object)


def write_with_csv_module(table, generator):
    dialect = {
        "delimiter": generator.choice(",;\t|"),
        "lineterminator": generator.choice(["\n", "\r\n"]),
        "quoting": generator.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    }
    encoding = generator.choice(["utf-8", "utf-8-sig"])
    with Path("a.csv").open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows([table.columns, *table.to_numpy()])
    return "a.csv"


def write_pandas_csv(table, generator):
    dialect = generator.choice([{}, {"sep": ";", "decimal": ","}, {"sep": "\t", "na_rep": "NA"}])
    table.infer_objects().to_csv("a.csv.gz", index=generator.random() < 0.5, **dialect)
    return "a.csv.gz"


def write_pandas_json(table, generator):
    orient = generator.choice(["records", "columns", "split", "table", "lines"])
    layout = {"orient": "records", "lines": True} if orient == "lines" else {"orient": orient}
    table.infer_objects().to_json("a.json", double_precision=15, **layout)
    return "a.json"


def write_workbook(table, generator):
    workbook = pytest.importorskip("openpyxl").Workbook()
    for _ in range(generator.randint(0, 2)):
        workbook.active.append(["Title"])
    for row in [list(table), *table.to_numpy().tolist()]:
        workbook.active.append(row)
    workbook.save("a.xlsx")
    return "a.xlsx"


@pytest.mark.slow
@pytest.mark.usefixtures("input_size")
@pytest.mark.filterwarnings("ignore:.*epoch")
@pytest.mark.parametrize(
    "write_table", [write_with_csv_module, write_pandas_csv, write_pandas_json, write_workbook]
)
def test_report_preserves_scores_of_random_table(run_report, write_table):
    for seed in range(10):
        generator = random.Random(seed)
        table = create_random_table(generator)
        errors = (table["p"].astype(float) - table["y"].astype(float)).abs()
        expected = {"all": errors.mean()}
        expected |= errors.groupby(table["g"].map(format_key)).mean().to_dict()
        expected |= errors.groupby(table["t"].map("{:%Y-%m}-01".format)).mean().to_dict()
        scores = run_report(f"{write_table(table, generator)} --by g --time t --every 1mo")
        assert scores == pytest.approx(expected, nan_ok=True), seed
