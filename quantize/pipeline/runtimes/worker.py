"""Opens a file in a vendor's runtime. It runs as a script of its own, since those libraries print, and may crash.

    python worker.py REQUEST REPLY

REQUEST holds the pickled name of the runtime and the arguments of its function. REPLY gets the pickled result, or the
text of an error. This file imports nothing of onnx-qat, so that it starts quickly.
"""

import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

Arrays = dict[str, Any]
Shapes = Mapping[str, Sequence[int]]
# The outputs for each batch; none if the runtime can only build the file.
Outputs = list[Arrays]


def openvino(path: Path, shapes: Shapes, batches: Sequence[Arrays]) -> Outputs:
    # Without its telemetry package, OpenVINO reports nothing.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    known = {name for port in compiled.inputs for name in port.names}
    results = (compiled({name: x for name, x in batch.items() if name in known}) for batch in batches)
    return [{name: y for port, y in result.items() for name in port.names} for result in results]


def htp_session(path: Path, shapes: Shapes) -> Any:
    """A session on the HTP, or on x86 on the simulator of its default chip, with these shapes for the inputs."""
    import onnx
    import onnxruntime as ort
    import onnxruntime_qnn as qnn

    def devices() -> list[Any]:
        return [each for each in ort.get_ep_devices() if each.ep_name == qnn.get_ep_name()]

    if not devices():
        ort.register_execution_provider_library(qnn.get_ep_name(), qnn.get_library_path())
    model = onnx.load(path, format="protobuf", load_external_data=False)
    for x in model.graph.input:
        for dim, size in zip(x.type.tensor_type.shape.dim, shapes.get(x.name, ()), strict=False):
            dim.dim_value = size
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    options.add_provider_for_devices(devices(), {"backend_path": qnn.get_qnn_htp_path()})
    # By default, onnxruntime would answer a failure by running everything on the CPU.
    return ort.InferenceSession(model.SerializeToString(), options, enable_fallback=False)


def htp(path: Path, shapes: Shapes, batches: Sequence[Arrays]) -> Outputs:
    session = htp_session(path, shapes)
    if all(part.ep_name == "CPUExecutionProvider" for part in session.get_provider_graph_assignment_info()):
        raise RuntimeError("the provider left every node to the CPU")
    names = [y.name for y in session.get_outputs()]
    return [dict(zip(names, session.run(None, batch), strict=True)) for batch in batches]


def tensorrt(path: Path, shapes: Shapes, batches: Sequence[Arrays]) -> Outputs:
    """Build an engine for the first GPUs that have float8. That needs no GPU, but running it would."""
    import tensorrt_rtx_bindings as trt

    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network, config = builder.create_network(0), builder.create_builder_config()
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(path)):
        raise RuntimeError(str(parser.get_error(0)))
    config.num_compute_capabilities = 1
    config.set_compute_capability(trt.ComputeCapability.SM89, 0)
    profile = builder.create_optimization_profile()
    for x in map(network.get_input, range(network.num_inputs)):
        if x.is_shape_tensor and batches:
            profile.set_shape_input(x.name, *[batches[0][x.name].ravel().tolist()] * 3)
        elif -1 in tuple(x.shape):
            profile.set_shape(x.name, *[tuple(shapes[x.name])] * 3)
    config.add_optimization_profile(profile)
    if builder.build_serialized_network(network, config) is None:
        raise RuntimeError("no engine was built")
    return []


RUNNERS: dict[str, Callable[[Path, Shapes, Sequence[Arrays]], Outputs]] = {
    each.__name__: each for each in (htp, openvino, tensorrt)
}


def main(request: Path, reply: Path) -> None:
    name, *arguments = pickle.loads(request.read_bytes())
    result: Outputs | str
    try:
        result = RUNNERS[name](*arguments)
    except Exception as error:  # The runtimes' errors have no common base.
        result = str(error) or type(error).__name__
    reply.write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
