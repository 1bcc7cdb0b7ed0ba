import pytest

from tests.quantize.operators.nodes import run_node, run_unchecked


@pytest.fixture(params=["kernel", "body", "bare kernel"])
def run_any(request):
    """Each way to run a node, for tests of bad input: every one has checks of its own."""
    if request.param == "bare kernel":
        return run_unchecked
    return lambda op_type, inputs, **options: run_node(op_type, inputs, request.param == "kernel", **options)
