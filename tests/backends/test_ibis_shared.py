"""Runs the shared tests of metric values on PostgreSQL. `test_ibis.py` also covers DuckDB."""

import pytest

from tests.interfaces import create_postgres_interface
from tests.metrics.test_cases import test_metric_returns_the_known_value

__all__ = ["test_metric_returns_the_known_value"]

pytestmark = pytest.mark.slow


@pytest.fixture
def interface(postgres):
    return create_postgres_interface(postgres)
