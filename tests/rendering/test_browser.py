"""The page in Chromium: its full tables, and its layout on a desktop, on a phone and in print."""

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

from frame_metrics.metrics.registry import resolve_metric
from frame_metrics.rendering.numbers import NumberFormat
from tests.rendering.programs import find_program

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("browser")]

DESKTOP_WIDTH = 1280
PHONE_WIDTH = 390
PAPER_WIDTH = 688  # A4 without the page's margins, in CSS pixels
MARKUP_LABEL = "</script><img src=x onerror=alert(1)>\"'&amp;"
MARKUP_MODEL = "<b>q</b>"
STORES = [*(f"store {number}" for number in range(58)), "São Paulo", MARKUP_LABEL]
METRICS = ["wmape", "rmse", "bias"]

# The size in pt of the smallest visible text, including the scale of an SVG.
GET_MIN_FONT_SIZE = """() => Math.min(...[...document.querySelectorAll("main *")]
    .filter(element => element.checkVisibility() && element.tagName != "style"
        && [...element.childNodes].some(node => node.nodeType == 3 && node.data.trim()))
    .map(element => {
        const matrix = element.getScreenCTM?.() ?? {a: 1, b: 0};
        const size = parseFloat(getComputedStyle(element).fontSize);
        return 0.75 * size * Math.hypot(matrix.a, matrix.b);
    }))"""


@pytest.fixture(scope="module")
def browser():
    executable_path = find_program("chromium")
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic"]
        browser = playwright.chromium.launch(executable_path=executable_path, args=flags)
        yield browser
        browser.close()


@pytest.fixture(scope="module")
def frame():
    generator = np.random.default_rng(0)
    index = pd.MultiIndex.from_product([STORES, pd.date_range("2026-06-01", periods=31)])
    frame = index.to_frame(index=False, name=["store", "ds"])
    frame["y"] = generator.uniform(100, 200, len(frame))
    frame["p"] = frame["y"] * generator.normal(1, 0.1, len(frame))
    frame[MARKUP_MODEL] = frame["y"] * generator.normal(1, 0.3, len(frame))
    frame.loc[(frame["store"] == "store 5") & (frame["ds"] >= "2026-06-25"), "p"] *= 9
    return frame


@pytest.fixture(scope="module")
def report(frame):
    return frame.regmetrics.report(
        "y",
        ["p", MARKUP_MODEL],
        metrics=METRICS,
        by="store",
        time="ds",
        every="1d",
        checks="wmape<=1 by=store",
    )


@pytest.fixture(scope="module")
def page_path(report, tmp_path_factory):
    return report.write(tmp_path_factory.mktemp("page") / "report.html")


@pytest.fixture
def open_page(browser, page_path):
    """Open a local file. The test fails on a script error, a policy violation or a request."""
    pages = []
    problems = []

    def open_page(width=DESKTOP_WIDTH, path=page_path, **options):
        page = browser.new_page(viewport={"width": width, "height": 800}, offline=True, **options)
        pages.append(page)
        page.on("pageerror", problems.append)
        page.on("console", lambda message: problems.append(message.text))
        page.on("request", lambda item: item.url == path.as_uri() or problems.append(item.url))
        page.goto(path.as_uri())
        return page

    yield open_page
    for page in pages:
        page.close()
    assert problems == []


def get_rows(table):
    return table.locator("tbody tr").evaluate_all(
        "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    )


def get_document_width(page):
    return page.evaluate("document.documentElement.scrollWidth")


@pytest.mark.parametrize("width", [DESKTOP_WIDTH, PHONE_WIDTH])
def test_full_table_finds_a_segment(open_page, width):
    page = open_page(width)
    table = page.locator("details.full").first
    expected_labels = {
        "STORE 5": ["store 5"],
        "sao": ["São Paulo"],
        "<img": [MARKUP_LABEL],
        ".*": [],
    }
    for query, expected in expected_labels.items():
        table.get_by_label("Search").fill(query)
        assert [row[0] for row in get_rows(table)][:1] == expected
        assert page.locator("img").count() == 0
    table.get_by_label("Search").fill("")
    assert table.locator("td.failed").count() == 1
    table.get_by_role("button", name="Show more").click()
    assert sorted(row[0] for row in get_rows(table)) == sorted(STORES)
    assert get_document_width(page) == width


def test_full_table_sorts_the_selected_model_and_metric(open_page, frame):
    table = open_page().locator("details.full").first
    table.locator("[name=model]").select_option(label=MARKUP_MODEL)
    table.locator("[name=metric]").select_option(label="Bias")
    table.get_by_role("button", name="Show more").click()
    bias = (frame[MARKUP_MODEL] - frame["y"]).groupby(frame["store"]).mean()
    for is_ascending in (False, True):
        table.get_by_role("button", name="Bias").click()
        rows = get_rows(table)
        expected = bias.sort_values(ascending=is_ascending)
        assert [row[0] for row in rows] == list(expected.index)
        assert [float(row[1]) for row in rows] == pytest.approx(list(expected), abs=0.0051)
    table.locator("[name=model]").select_option(label="All models")
    assert table.locator("thead small").all_text_contents()[:2] == ["p", MARKUP_MODEL]


def test_full_table_has_the_same_text_without_javascript(open_page):
    scripted = open_page().locator("details.full").first
    scripted.get_by_role("button", name="Show more").click()
    static = open_page(java_script_enabled=False).locator("details.full").first
    static.locator("summary").click()
    assert static.get_by_text("São Paulo").is_visible()
    assert not static.get_by_label("Search").is_visible()
    assert get_rows(static) == get_rows(scripted)


def test_script_formats_numbers_as_python_does(open_page):
    values = [0.125, 0.135, 2.675, 2.5, -1e-9, -1234567.891, 1e15, 1.2e-7, np.nan, np.inf, -np.inf]
    formats = [NumberFormat(2), NumberFormat(0), NumberFormat(0, is_percentage=True)]
    formats.append(NumberFormat.from_values(resolve_metric("mae"), 1e-9))
    texts = open_page().evaluate(
        "([formats, values]) => formats.map(format => values.map(createFormatter(format)))",
        [list(map(list, formats)), values],
    )
    assert texts == [list(map(item.format_value, values)) for item in formats]


def test_heat_map_scrolls_on_a_phone_and_keeps_its_row_headers(open_page):
    page = open_page(PHONE_WIDTH)
    scroller = page.locator(".scroll:has(.heat)").first
    cells = scroller.locator("tbody tr").first.locator("td")
    is_complete = "cell => cell.checkVisibility() && cell.scrollWidth <= cell.clientWidth"
    assert cells.evaluate_all(f"cells => cells.filter({is_complete}).length") == 31
    assert scroller.locator("+ .hint").is_visible()
    assert scroller.locator("tbody th").first.bounding_box()["x"] == pytest.approx(
        scroller.bounding_box()["x"], abs=1
    )
    end_offset = scroller.evaluate("element => element.scrollLeft")
    assert end_offset > 0
    scroller.focus()
    page.keyboard.press("ArrowLeft")
    page.wait_for_function(
        "([element, offset]) => element.scrollLeft < offset",
        arg=[scroller.element_handle(), end_offset],
    )


def test_printed_page_fits_the_paper_in_at_least_7_pt(open_page):
    page = open_page(PAPER_WIDTH)
    table = page.locator("details.full").first
    table.locator("[name=model]").select_option(label="All models")
    page.emulate_media(media="print")
    assert page.evaluate(GET_MIN_FONT_SIZE) >= 7
    assert get_document_width(page) == PAPER_WIDTH
    assert page.locator(".heat:visible tbody tr:first-child td").count() == 31
    assert not table.get_by_label("Search").is_visible()


def test_full_table_works_in_a_notebook_frame(open_page, report, tmp_path):
    path = tmp_path / "notebook.html"
    path.write_text(f"<meta charset=utf-8>{report._repr_html_()}", "utf-8")
    table = open_page(path=path).frame_locator("iframe").locator("details.full").first
    table.get_by_label("Search").fill("paulo")
    assert [row[0] for row in get_rows(table)] == ["São Paulo"]
