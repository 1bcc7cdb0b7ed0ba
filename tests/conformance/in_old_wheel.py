"""Runs the requested files in the onnxruntime on the path. The reply has each file's outputs, or its error."""

import pickle
import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort


def outputs_of(path, feeds):
    arrays = {name: np.array(numbers, dtype) for name, (dtype, numbers) in feeds.items()}
    try:
        session = ort.InferenceSession(path, providers=["CPUExecutionProvider"])
        results = session.run(None, arrays)
    except Exception as error:
        return str(error)
    return {y.name: array.tolist() for y, array in zip(session.get_outputs(), results, strict=True)}


if __name__ == "__main__":
    ort.set_default_logger_severity(4)
    request, reply = map(Path, sys.argv[1:])
    reply.write_bytes(pickle.dumps([outputs_of(*each) for each in pickle.loads(request.read_bytes())]))
