"""The vendors' runtimes, which are optional extras, and how a file is handed to one."""

import importlib.metadata
import pickle
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from quantize.pipeline.runtimes import worker
from quantize.targets.target import RuntimeName
from rewrites.errors import QuantizeError, one_line


class RuntimeRefusalError(QuantizeError):
    """The target's runtime refuses an export, or computes something else than was simulated."""

    def __init__(self, finding: str, node: str | None = None) -> None:
        advice = "--skip the unusual layers" if node is None else f"it goes wrong at '{node}', so --skip that"
        super().__init__(
            f"nothing was written: {finding}; {advice}. --skip-runtime-check writes the file with this fault"
        )


@dataclass(frozen=True)
class Runtime:
    name: RuntimeName
    # Its title takes the version of its package.
    title: str
    package: str
    extra: str
    computes: bool = True
    # Whether it compiles a file for given shapes.
    needs_shapes: bool = True
    # A simulator takes seconds for each sample of a real model.
    is_slow: bool = False

    def installed(self) -> str | None:
        """Its title, if it is installed."""
        try:
            return self.title.format(importlib.metadata.version(self.package))
        except importlib.metadata.PackageNotFoundError:
            return None

    def run(self, path: Path, shapes: worker.Shapes, batches: Sequence[worker.Arrays]) -> worker.Outputs:
        with tempfile.TemporaryDirectory(prefix="onnx-qat-") as folder:
            request, reply = Path(folder, "request"), Path(folder, "reply")
            request.write_bytes(pickle.dumps((self.name, path.absolute(), shapes, batches)))
            # -P keeps the modules beside the script from hiding others.
            command = [sys.executable, "-P", worker.__file__, str(request), str(reply)]
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
            crash = f"it crashed with status {done.returncode}"
            result = pickle.loads(reply.read_bytes()) if reply.exists() else crash
        if isinstance(result, list):
            return result
        # The cause is often only in the runtime's log.
        logged = re.findall(".*(?:rror|Assertion).*", done.stderr.decode(errors="replace"))
        raise RuntimeRefusalError(
            f"{self.installed()} fails on the export ({one_line(RuntimeError('; '.join([result, *logged[:1]])))})"
        )


RUNTIMES = {
    each.name: each
    for each in (
        Runtime("htp", "the HTP of onnxruntime-qnn {}", "onnxruntime-qnn", "qnn", is_slow=True),
        Runtime("openvino", "OpenVINO {}", "openvino", "openvino", needs_shapes=False),
        Runtime("tensorrt", "TensorRT-RTX {}", "tensorrt-rtx-cu12-bindings", "tensorrt", computes=False),
    )
}
