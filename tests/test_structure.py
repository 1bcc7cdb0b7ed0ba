"""The rules that keep the packages apart, and the promise that public names stay."""

import ast
from pathlib import Path

import networkx as nx

import quantize

ROOT = Path(__file__).parents[1]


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


def test_imports_run_one_way():
    graph = import_graph()
    assert graph.number_of_edges() > 100
    assert not [
        edge for edge in graph.edges if edge[0].startswith("rewrites") and edge[1].startswith("quantize")
    ]
    assert next(nx.simple_cycles(graph), None) is None


def test_the_public_names():
    assert set(quantize.__all__) == {
        *(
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
        *("Trainer", "TrainOptions", "StepResult"),
    }
    assert all(hasattr(quantize, name) for name in quantize.__all__)
