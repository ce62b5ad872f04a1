from tests.io.conftest import run_report

__all__ = ["run_report"]
