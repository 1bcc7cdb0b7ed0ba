"""Opens programs that use our kernels."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

import quantize.operators  # noqa: F401 - registers the bodies
from quantize.native import library_path
from quantize.runtime.cpu.lowering import PRIVATE_OPS, lowered
from rewrites.bodies import attach_bodies
from rewrites.program import Backend, Program, VariableStore
from rewrites.signatures import SIGNATURES

# What kernels/ort/library.cc registers.
KERNELS = PRIVATE_OPS | SIGNATURES.keys()


def native_backend(threads: int = 0) -> Backend:
    return Backend(library=library_path(), threads=threads)


def open_program(
    model: ir.Model,
    backend: Backend,
    stores: Sequence[VariableStore] = (),
    updates: Mapping[str, str] | None = None,
) -> Program:
    """A program in which our operators run as kernels, or as bodies if the backend has no library."""
    # Our layers run on the CPU, and would take the work from any other provider.
    if backend.library and backend.optimize and tuple(backend.providers) == Backend.providers:
        model = lowered(model, {name for store in stores for name in store.current})
    attach_bodies(model, except_for=KERNELS if backend.library else (), private=True)
    return Program(model, backend, stores, updates)
