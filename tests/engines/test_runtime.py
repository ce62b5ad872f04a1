"""Behaviour at the level of the process: forks, threads, imports, shutdown and lost workers."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.catalogue import create_sample_frame
from tests.engines.subprocesses import assert_runs_cleanly
from tests.interfaces import assert_close, to_pandas


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires os.fork")
@pytest.mark.parametrize("engine", ["numpy", "compiled"])
def test_report_on_pandas_works_in_forked_child(engine):
    pytest.importorskip("llvmlite")
    assert_runs_cleanly(f"""
        import multiprocessing, numpy as np, pandas as pd, polars as pl, frame_metrics

        pl.DataFrame({{"k": range(10**6)}}).group_by("k").len()  # Starts the threads of Polars.
        y = np.arange(300_000.0)
        frame = pd.DataFrame({{"y": y, "p": y + 2, "k": (y % 3).astype(str)}})

        def compute_values():
            options = dict(metrics=["mae", "medae"], by="k", engine={engine!r})
            return frame.regmetrics.report("y", "p", **options).table["value"].tolist()

        assert compute_values() == [2] * 8
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.apply_async(compute_values).get(60) == [2] * 8
    """)


@pytest.mark.slow
def test_evaluate_is_thread_safe(array_engine):
    frame = array_engine.create_frame(create_sample_frame(0, rows=200_000))

    def compute_values(percent):
        metrics = {"hits": f"within(tolerance={percent / 100})", "r2": "r2", "medae": "medae"}
        table = frame.regmetrics.evaluate(
            "y", "p", metrics=metrics, by="k", engine=array_engine.engine
        )
        return [value for name in metrics for value in table[name]]

    percents = range(1, 13)
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(compute_values, percents)) == list(map(compute_values, percents))


@pytest.mark.slow
def test_small_call_imports_no_heavy_library_and_needs_no_pyarrow():
    assert_runs_cleanly("""
        import sys
        sys.modules["pyarrow"] = None
        import pandas as pd, polars as pl, frame_metrics

        data = {"y": [1, 2], "p": [2, 4], "k": ["a", "b"]}
        for frame in (pd.DataFrame(data), pl.DataFrame(data)):
            assert list(frame.regmetrics.evaluate("y", "p", by="k")["mae"]) == [1, 2]
            assert len(frame.regmetrics.report("y", "p", segments=["k"]).table)
        heavy = set("llvmlite scipy narwhals matplotlib jinja2 click dask duckdb pyspark".split())
        assert not heavy & sys.modules.keys(), heavy & sys.modules.keys()
    """)


@pytest.mark.slow
def test_polars_call_and_command_do_not_import_pandas(tmp_path):
    create_sample_frame(0).write_parquet(tmp_path / "rows.parquet")
    assert_runs_cleanly(f"""
        import os, sys, polars as pl, frame_metrics
        from frame_metrics.cli.commands import run_command

        os.chdir({str(tmp_path)!r})
        assert len(pl.read_parquet("rows.parquet").regmetrics.evaluate("y", ["p"], by="k"))
        arguments = "report rows.parquet --actual y --predicted p --by k -o out.csv".split()
        assert run_command(arguments) == 0
        assert "pandas" not in sys.modules

        import pandas as pd
        frame = pd.DataFrame({{"y": [1, 2], "p": [2, 4]}})
        assert frame.regmetrics.mae("y", "p") == frame["y"].regmetrics.mae(frame["p"]) == 1.5
        assert list(frame.groupby("y").regmetrics.mae("y", "p")) == [1, 2]
    """)


@pytest.mark.slow
@pytest.mark.parametrize(
    "modules", ["frame_metrics, dask.dataframe", "dask.dataframe, frame_metrics"]
)
def test_dask_accessor_is_registered_in_either_import_order(modules):
    pytest.importorskip("dask.dataframe")
    assert_runs_cleanly(f"""
        import {modules}, pandas as pd

        frame = dask.dataframe.from_pandas(pd.DataFrame({{"y": [1, 2], "p": [2, 4]}}), 2)
        assert frame.regmetrics.mae("y", "p").compute()["mae"][0] == 1.5
    """)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["auto", "compiled"])
@pytest.mark.parametrize("is_first_call", [False, True])
def test_metric_works_in_atexit_handler(engine, is_first_call):
    pytest.importorskip("llvmlite")
    assert_runs_cleanly(f"""
        import atexit, os, numpy as np, pandas as pd, frame_metrics

        frame = pd.DataFrame({{"y": np.zeros(300_000), "p": 2.0}})

        def compute_mae():
            return frame.regmetrics.mae("y", "p", engine={engine!r})

        atexit.register(os._exit, 1)  # Reached only if the handler below raises.
        atexit.register(lambda: os._exit(compute_mae() != 2))
        if not {is_first_call}:
            compute_mae()
    """)


@pytest.mark.slow
@pytest.mark.xdist_group("dask")
def test_evaluate_on_dask_survives_loss_of_worker(dask_client):
    import dask.dataframe as dd
    from distributed import Event

    def delay_partition(partition):
        Event("started").set()
        time.sleep(0.2)
        return partition

    frame = to_pandas(create_sample_frame(0, rows=2000))
    dask_frame = dd.from_pandas(frame, 16).map_partitions(delay_partition, meta=frame[:0])
    started = Event("started")
    worker_pid = next(iter(dask_client.run(os.getpid).values()))

    def kill_worker():
        if started.wait(60):
            os.kill(worker_pid, signal.SIGKILL)

    kill_thread = threading.Thread(target=kill_worker)
    kill_thread.start()
    result = dask_frame.regmetrics.evaluate("y", "p", by="k").compute()
    kill_thread.join()

    dask_client.wait_for_workers(2, timeout=60)
    assert worker_pid not in dask_client.run(os.getpid).values()
    expected = frame.regmetrics.evaluate("y", "p", by="k")
    for name in ("n", "rmse", "r2"):
        assert_close(result[name], expected[name])


@pytest.mark.parametrize("backend_interface", ["duckdb", "spark"], indirect=True)
def test_evaluate_on_sql_scans_input_once(backend_interface):
    data = create_sample_frame(0)
    query = backend_interface.create_accessor(data).evaluate("y", ["p", "q"], by="k")
    if backend_interface.name == "spark":
        assert query._jdf.queryExecution().optimizedPlan().collectLeaves().size() == 1
    else:
        expected = backend_interface.create_frame(data).explain().lower().count("scan")
        assert query.explain().lower().count("scan") == expected > 0


@pytest.mark.parametrize("backend_interface", ["duckdb", "spark"], indirect=True)
def test_metric_on_sql_rejects_unsupported_operation(backend_interface):
    with pytest.raises(ValueError, match="maape"):
        backend_interface.create_accessor(create_sample_frame(0)).maape("y", "p")
