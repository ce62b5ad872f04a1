"""The package's imports follow the order of its layers."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import frame_metrics

PACKAGE_DIRECTORY = Path(frame_metrics.__file__).parent
# Each layer may import only those before it.
LAYERS = [
    "errors", "options", "formula", "metrics", "planning", "engines", "backends", "evaluation",
    "inference", "history", "checks", "report", "rendering", "api", "io", "cli",
]  # fmt: skip


def get_module_name(path):
    parts = path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


MODULE_PATHS = {get_module_name(path): path for path in PACKAGE_DIRECTORY.rglob("*.py")}


def iter_imported_modules(path):
    """Yield each module of the package that a file imports, lazily or inside a function too."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in MODULE_PATHS)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            if node.module not in MODULE_PATHS:
                continue
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in MODULE_PATHS else node.module


IMPORT_GRAPH = {name: set(iter_imported_modules(path)) for name, path in MODULE_PATHS.items()}
IMPORT_EDGES = [
    (importer, imported)
    for importer, modules in IMPORT_GRAPH.items()
    if importer != "frame_metrics"
    for imported in sorted(modules)
]


def get_layer(module_name):
    return module_name.split(".")[1]


def get_layer_index(module_name):
    return LAYERS.index(get_layer(module_name))


def find_imports(importer_layers, imported_package):
    """Return the edges from any of `importer_layers` into `imported_package`."""
    prefix = f"frame_metrics.{imported_package}."
    return [
        (importer, imported)
        for importer, imported in IMPORT_EDGES
        if get_layer(importer) in importer_layers and f"{imported}.".startswith(prefix)
    ]


def test_layers_cover_the_package():
    assert {get_layer(name) for name in MODULE_PATHS if name != "frame_metrics"} == set(LAYERS)


def test_imports_follow_layer_order():
    upward_imports = [
        (importer, imported)
        for importer, imported in IMPORT_EDGES
        if get_layer_index(imported) > get_layer_index(importer)
    ]
    assert upward_imports == []


def test_imports_have_no_cycle():
    assert len(IMPORT_EDGES) > len(MODULE_PATHS)
    TopologicalSorter(IMPORT_GRAPH).prepare()  # raises CycleError, which names the modules


def test_array_engine_is_not_imported_after_evaluation():
    assert find_imports({"backends"}, "engines.array")
    later_layers = LAYERS[LAYERS.index("evaluation") + 1 :]
    assert find_imports(later_layers, "engines.array") == []


@pytest.mark.parametrize("layer", sorted(set(LAYERS) - {"errors", "api", "io", "rendering", "cli"}))
def test_cli_imports_only_api_io_and_rendering(layer):
    assert find_imports({"cli"}, layer) == []


@pytest.mark.parametrize(
    "module", ["backends.base", "backends.dispatch", "evaluation.execution", "evaluation.pipeline"]
)
def test_rendering_runs_no_query(module):
    assert f"frame_metrics.{module}" in MODULE_PATHS
    assert find_imports({"rendering"}, module) == []


def test_import_loads_no_optional_or_slow_library():
    script = "import sys, frame_metrics; print(*sys.modules)"
    process = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    loaded_modules = set(process.stdout.split())
    deferred_modules = {
        "pandas", "pyarrow", "llvmlite", "scipy", "jinja2", "matplotlib", "narwhals",
        "frame_metrics.report", "frame_metrics.rendering",
    }  # fmt: skip
    assert "frame_metrics.api" in loaded_modules
    assert loaded_modules & deferred_modules == set()
