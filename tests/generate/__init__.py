"""Generates the reference pages and the type stubs. Run it as `python -m tests.generate`."""

from tests.generate.api_reference import render_api_reference
from tests.generate.metric_pages import (
    render_backend_support,
    render_metric_reference,
    render_migration_guide,
)
from tests.generate.stubs import render_accessor_stub, render_metrics_stub

# The function that renders each file, by path from the repository root.
GENERATED = {
    "docs/api.md": render_api_reference,
    "docs/metrics.md": render_metric_reference,
    "docs/migration.md": render_migration_guide,
    "docs/what-runs-where.md": render_backend_support,
    "frame_metrics/api/generated.pyi": render_accessor_stub,
    "frame_metrics/metrics/__init__.pyi": render_metrics_stub,
}
