"""The rules that keep the packages apart, and the promise that public names stay."""

import ast
from pathlib import Path

import networkx as nx

import quantize

ROOT = Path(__file__).parents[1]
# docs/architecture.md says what each is for.
LAYERS = [
    *("blas_threads", "native", "operators", "data", "runtime", "graph", "metrics", "targets", "planning"),
    *("optim", "calibration", "training", "reconstruction", "exporting", "diagnosis", "pipeline", "report"),
    *("quant_ops", "raw_ops", "api", "cli", "__main__"),
]


def import_graph():
    paths = [path for package in ("quantize", "rewrites") for path in (ROOT / package).rglob("*.py")]
    modules = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in paths
    }
    graph = nx.DiGraph()
    for module, path in modules.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            names = (
                [alias.name for alias in node.names] if isinstance(node, ast.Import | ast.ImportFrom) else []
            )
            if isinstance(node, ast.ImportFrom):
                names = [
                    f"{node.module}.{n}" if f"{node.module}.{n}" in modules else node.module for n in names
                ]
            graph.add_edges_from((module, name) for name in names if name in modules)
    return graph


def place_of(module):
    """The folder of `quantize` that holds the module, or the module if it is loose."""
    return module.split(".")[1]


def test_imports_run_one_way():
    graph = import_graph()
    assert graph.number_of_edges() > 100
    assert not [
        edge for edge in graph.edges if edge[0].startswith("rewrites") and edge[1].startswith("quantize")
    ]
    assert next(nx.simple_cycles(graph), None) is None


def test_a_layer_imports_only_those_before_it():
    edges = [edge for edge in import_graph().edges if all(each.startswith("quantize.") for each in edge)]
    assert len(edges) > 100
    assert not [(a, b) for a, b in edges if LAYERS.index(place_of(a)) < LAYERS.index(place_of(b))]


def test_every_module_is_in_a_layer():
    modules = [module for module in import_graph() if module.startswith("quantize.")]
    assert set(map(place_of, modules)) == set(LAYERS)
    loose = {path.stem for path in (ROOT / "quantize").glob("*.py")}
    assert loose == {"__init__", "__main__", "blas_threads", "native", "quant_ops", "raw_ops"}


def test_the_folders_of_tests_mirror_the_source():
    for package in ("quantize", "rewrites"):
        for path in (ROOT / "tests" / package).rglob("test_*.py"):
            assert (ROOT / path.parent.relative_to(ROOT / "tests") / "__init__.py").exists(), path


def test_the_public_names():
    assert set(quantize.__all__) == {
        *(
            "AccuracyError",
            "QuantizeError",
            "Session",
            "quant_ops",
            "raw_ops",
            "load",
            "save",
            "insert",
            "gradients",
            "collections",
        ),
        *("create_training_graph", "create_eval_graph", "calibrate", "train", "export", "quantize_model"),
        *("experimental_create_training_graph", "experimental_create_eval_graph", "sensitivity"),
        *("Target", "register_target"),
        *("compare", "CompareReport"),
        *("Trainer", "TrainOptions", "StepResult"),
    }
    assert all(hasattr(quantize, name) for name in quantize.__all__)
