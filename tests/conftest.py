"""The `--quick` option, and fixtures that run one test body on several interfaces."""

import os

import pytest

from frame_metrics.engines import threads
from frame_metrics.engines.array import dispatch, scan
from tests.interfaces import (
    INTERFACES,
    create_ibis_duckdb_interface,
    create_postgres_interface,
    create_spark_interface,
)
from tests.postgres_server import find_postgres_programs, run_postgres

_INTERFACE_NAMES = [*INTERFACES, "spark"]
_QUICK_INTERFACE_NAMES = {"pandas", "polars", "polars-lazy", "expression"}
_CLUSTER_FIXTURE_NAMES = {"spark", "dask_client", "postgres_url", "warehouse"}


def pytest_addoption(parser):
    parser.addoption(
        "--quick",
        action="store_true",
        help=f"deselect slow tests, and all interfaces but {sorted(_QUICK_INTERFACE_NAMES)}",
    )


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "slow: a simulation, subprocess or cluster test, which --quick deselects"
    )


def pytest_collection_modifyitems(config, items):
    if config.getoption("--quick"):
        config.hook.pytest_deselected(items=[item for item in items if not _is_quick(item)])
        items[:] = filter(_is_quick, items)


def _is_quick(item):
    if item.get_closest_marker("slow") or _CLUSTER_FIXTURE_NAMES.intersection(item.fixturenames):
        return False
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    names = {value for value in parameters if isinstance(value, str) and value in _INTERFACE_NAMES}
    return names <= _QUICK_INTERFACE_NAMES


@pytest.fixture(scope="session")
def spark():
    """A local Spark session. With FRAME_METRICS_REQUIRE_SPARK set, its absence is a failure."""
    if not os.environ.get("FRAME_METRICS_REQUIRE_SPARK"):
        pytest.importorskip("pyspark", reason='Spark is not installed: pip install ".[spark]"')
    from pyspark.sql import SparkSession

    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    settings = {
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.memory": "3g",
        # For many small queries, the optimizing JIT compiler costs more than it saves.
        "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.sql.shuffle.partitions": "3",
        "spark.sql.session.timeZone": "UTC",
    }
    session = SparkSession.builder.master("local[2]").config(map=settings).getOrCreate()
    session.sparkContext.setLogLevel("ERROR")
    yield session
    session.stop()


@pytest.fixture(scope="session")
def dask_client():
    """A client of two local worker processes, so that tasks are really serialized."""
    distributed = pytest.importorskip("distributed")
    settings = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with (
        distributed.LocalCluster(n_workers=2, processes=True, **settings) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


@pytest.fixture(scope="session")
def postgres_url():
    """A temporary server. With FRAME_METRICS_REQUIRE_PROGRAMS set, its absence is a failure."""
    if find_postgres_programs() is None:
        stop = pytest.fail if os.environ.get("FRAME_METRICS_REQUIRE_PROGRAMS") else pytest.skip
        stop("PostgreSQL is not installed: apt-get install postgresql")
    with run_postgres() as url:
        yield url


@pytest.fixture(scope="session")
def postgres(postgres_url):
    """An Ibis connection to the server."""
    connection = pytest.importorskip("ibis").connect(postgres_url)
    yield connection
    connection.disconnect()


def _parametrize_interfaces(names):
    """Return a fixture decorator. Each cluster's tests share an xdist worker, so it starts once."""
    marks = {name: pytest.mark.xdist_group(name) for name in ("spark", "dask")}
    return pytest.fixture(params=[pytest.param(name, marks=marks.get(name, ())) for name in names])


def _get_interface(request):
    if request.param == "spark":
        return create_spark_interface(request.getfixturevalue("spark"))
    if request.param == "postgres":
        return create_postgres_interface(request.getfixturevalue("postgres"))
    if request.param == "ibis-duckdb":
        pytest.importorskip("ibis")
        return create_ibis_duckdb_interface()
    interface = INTERFACES[request.param][0]
    pytest.importorskip(interface.required_module)
    if request.param == "dask":
        request.getfixturevalue("dask_client")
    return interface


@_parametrize_interfaces(_INTERFACE_NAMES)
def interface(request):
    """Every interface."""
    return _get_interface(request)


@_parametrize_interfaces(name for name in _INTERFACE_NAMES if "expression" not in name)
def any_frame(request):
    """Every interface except Polars expressions."""
    return _get_interface(request)


@_parametrize_interfaces(name for name in INTERFACES if name not in ("dask", "duckdb"))
def local(request):
    """Every pandas and Polars interface, expressions included."""
    return _get_interface(request)


@_parametrize_interfaces(["pandas", "polars", "polars-lazy", "duckdb", "dask", "spark"])
def backend_interface(request):
    """One interface for each backend."""
    return _get_interface(request)


@_parametrize_interfaces(["postgres", "ibis-duckdb"])
def warehouse(request):
    """The databases that Ibis connects to."""
    return _get_interface(request)


@_parametrize_interfaces(["pandas", "polars"])
def in_memory(request):
    """The two eager backends."""
    return _get_interface(request)


@_parametrize_interfaces(["pandas", "pandas-kernel", "pandas-arrow", "polars", "polars-kernel"])
def array_engine(request):
    """The array engine with NumPy and with compiled kernels, on each memory layout."""
    return _get_interface(request)


@pytest.fixture(autouse=True)
def _reset_kernel_usage():
    """Keep the work of earlier tests from counting towards the compilation of a kernel."""
    dispatch.get_kernel_usage.cache_clear()


@pytest.fixture
def tiny_blocks(monkeypatch):
    """Shrink blocks and thread partitions, so that a few hundred rows cross many boundaries."""
    monkeypatch.setattr(threads, "BLOCK_ROWS", 19)
    monkeypatch.setattr(threads, "MIN_ROWS_PER_THREAD", 50)
    monkeypatch.setattr(threads, "THREAD_COUNT", 3)
    monkeypatch.setattr(scan, "MIN_ROWS_PER_GROUP_AND_THREAD", 0)
    monkeypatch.setattr(scan, "GROUPS_PER_MERGE_BLOCK", 5)
