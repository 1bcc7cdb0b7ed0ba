"""Models of one node as a user would write them: few attributes, and no types but those of the inputs."""

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

import quantize
from quantize.runtime.cpu.backend import CpuBackend
from rewrites.program import Program
from rewrites.signatures import SIGNATURES, complete_attributes


def node_model(op_type, inputs, outputs=1, opset=18, ranks=True, **attributes):
    """The outputs are y0, y1 and so on. An input of None is left out."""
    names = [name if array is not None else "" for name, array in inputs.items()]
    results = [f"y{index}" for index in range(outputs)]
    node = helper.make_node(op_type, names, results, domain="onnx_qat", **attributes)
    return model_of([node], inputs, results, opset, ranks)


def model_of(nodes, inputs, outputs, opset=18, ranks=True):
    infos = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(array.dtype), [None] * array.ndim if ranks else None
        )
        for name, array in feeds_of(inputs).items()
    ]
    graph = helper.make_graph(nodes, "test", infos, [onnx.ValueInfoProto(name=name) for name in outputs])
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("onnx_qat", 1)]
    return helper.make_model(graph, opset_imports=imports, ir_version=10)


def feeds_of(inputs):
    return {name: np.asarray(array) for name, array in inputs.items() if array is not None}


def open_node(op_type, inputs, native, outputs=1, threads=1, **options):
    """A function from inputs, of the types and ranks of these, to a list of outputs."""
    session = quantize.Session(
        node_model(op_type, inputs, outputs, **options), native=native, threads=threads
    )
    return lambda given: list(session.run(feeds_of(given)).values())[:outputs]


def run_node(op_type, inputs, native, outputs=1, **options):
    return open_node(op_type, inputs, native, outputs, **options)(inputs)


def run_unchecked(op_type, inputs, outputs=1, **attributes):
    """The kernel as someone meets it who registers the library: nothing in Python checks the node."""
    written = {each.name: each.value for each in complete_attributes(SIGNATURES[op_type], attributes)}
    model = ir.from_proto(node_model(op_type, inputs, outputs, **written))
    return list(Program(model, CpuBackend(1).settings).run(feeds_of(inputs)).values())
