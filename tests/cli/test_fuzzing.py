"""Randomly mutated text gives a value or a descriptive error."""

import math
import random
from pathlib import Path

import polars as pl
import pytest

from frame_metrics import Check
from frame_metrics.io.numbers import parse_number
from frame_metrics.io.times import parse_times
from frame_metrics.metrics.registry import resolve_metric

TOKENS = [*"()[]{}=<>,.;%'\"\\-+*e019 \n\0é²٣", "", "", "1e999", "nan", "None", "True", "9" * 400]
METRICS = ["rmse", "within(tolerance=0.05)", "pinball(quantile=0.9)", "mase(season=7)"]
CHECKS = ["a20>=0.8", "wmape<=35% by=a,b min_rows=30", "mae baseline=q max_worsening=5%"]


def generate_mutations(examples, count):
    """Yield `count` examples, each with one to three tokens inserted or substituted."""
    generator = random.Random(0)
    for _ in range(count):
        text = generator.choice(examples)
        for _ in range(generator.randint(1, 3)):
            index = generator.randint(0, len(text))
            token = generator.choice(TOKENS)
            replaced_length = generator.choice([0, 0, 1, 3])
            text = text[:index] + token + text[index + replaced_length :]
        yield text


@pytest.mark.slow
@pytest.mark.parametrize(("parse", "examples"), [(resolve_metric, METRICS), (Check.parse, CHECKS)])
def test_parser_raises_only_its_own_errors(parse, examples):
    parsed_count = 0
    for text in generate_mutations(examples, 2000):
        try:
            parsed_count += bool(str(parse(text)))
        except ValueError, TypeError:
            error = pytest.ExceptionInfo.from_current()
            assert "frame_metrics" in error.traceback[-1].path.parts, error.value
    assert parsed_count > 20


def test_parse_number_agrees_with_float_or_returns_null():
    texts = list(generate_mutations(["1,234.5", "-12", "1e-3", "1 000", "0.5"], 3000))
    comma_texts = [text.translate(str.maketrans(".,", ",.")) for text in texts]
    values = pl.select(parse_number(pl.lit(pl.Series(texts)), ".")).to_series()
    assert values.equals(pl.select(parse_number(pl.lit(pl.Series(comma_texts)), ",")).to_series())
    assert values.count() > 100
    for text, value in zip(texts, values, strict=True):
        if value is not None and not math.isnan(value):
            assert value == float(text.translate(str.maketrans("", "", ",' "))), text


@pytest.mark.slow
def test_parse_times_returns_time_or_null_or_names_date_format():
    examples = ["2024-01-31", "31/01/2024 10:00", "202401", "1 Feb 2024", "2024-01-31T10:00+01:00"]
    parsed_count = 0
    for index, text in enumerate(generate_mutations(examples, 600)):
        try:
            parsed_count += parse_times([text], "t", None, to_utc=index % 2 == 0).count()
        except ValueError as error:
            assert "--date-format" in str(error), text
    assert parsed_count > 20


CONFIG_KEYS = [
    *("metrics", "checks", "segments", "bins", "ci", "seed", "every", "time", "weight", "na"),
    *("totals", "title", "delimiter", "encoding", "date_format", "series", "order_by"),
    *("average_over", "cluster", "train", "sheet"),
]
CONFIG_VALUES = [
    *("1", "-1.5", "nan", "true", "2024-01-01", '""', '"g"', '"mae"', "[]", "[[]]", "[1]", "{}"),
    *("[{}]", "{g = 3}", "{a = []}", '[["g", 1]]', '"%"'),
]
CHECK_TABLES = [
    f'[{{metric = "mae", max = 9, {field} = {value}}}]'
    for field in ("by", "previous", "baseline", "predicted", "min_rows", "min")
    for value in ("1", "[[]]", "{}")
] + ["[{metric = 1, max = 1}]"]
VALID_CONFIG = 'title = "x"\nsegments = ["g", ["g", "y"]]\nbins = {y = 2}'
INTERPRETER_ERROR_WORDS = ("unhashable", "object", "operand", "argument", "instances")


@pytest.mark.slow
def test_report_accepts_or_rejects_any_config_in_one_line(run_report):
    Path("a.csv").write_text("y,p,g\n1,2,a\n")
    generator = random.Random(0)
    configs = [
        f"{generator.choice(CONFIG_KEYS)} = {generator.choice(CONFIG_VALUES)}" for _ in range(120)
    ]
    configs += [f"checks = {value}" for value in CONFIG_VALUES + CHECK_TABLES]
    configs += generate_mutations([VALID_CONFIG], 40)
    for config in configs:
        result = run_report("a.csv --config c.toml", {"c.toml": config})
        assert isinstance(result, str) or result["all"] == 1, config
        for word in INTERPRETER_ERROR_WORDS:
            assert word not in result, config
