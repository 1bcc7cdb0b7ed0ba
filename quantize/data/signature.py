"""What the model asks of its data: names, types, shapes and the batch size."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from quantize.data.conversion import is_numeric
from quantize.data.tokens import TokenInputs
from rewrites.errors import QuantizeError
from rewrites.values import name_of

LABELS = "labels"

Dims = tuple[int | str, ...]  # A free dimension is its name.


@dataclass(frozen=True)
class Input:
    name: str
    dtype: np.dtype[Any]
    dims: Dims | None
    is_mask: bool = False  # Whether -inf does no harm in it.
    batched: bool = True  # If not, as with a scalar, one value serves a whole batch.
    window: int = 0  # A cache that slides has room for so many tokens from the start.

    @property
    def fixed_rows(self) -> int | None:
        return self.dims[0] if self.dims and isinstance(self.dims[0], int) else None

    @property
    def first_axis_name(self) -> str | None:
        return self.dims[0] if self.dims and isinstance(self.dims[0], str) and self.dims[0] != "?" else None

    def is_stack(self, shape: tuple[int, ...]) -> bool:
        """Whether each row of such an array is a whole value of this input."""
        return self.dims is not None and len(shape) > 0 and fits(shape[1:], self.dims)

    def is_shared(self, rows: int) -> bool:
        """Whether an array of so many rows is one value for all samples."""
        return rows == 1 and (not self.batched or self.fixed_rows == 1)

    def check_shape(self, shape: tuple[int, ...], what: str) -> None:
        """Refuse an array that is not a run of samples for this input."""
        if shape and (self.dims is None or fits(shape[1:], self.dims[1:])):
            return
        raise self.wrong_shape(shape, what, _shape_remedy(shape, self.dims or ("N",)))

    def wrong_shape(self, shape: tuple[int, ...], what: str, remedy: str) -> QuantizeError:
        takes = "samples on axis 0" if self.dims is None else show(self.dims)
        return QuantizeError(
            f"{what} has shape {show(shape)}, but input '{self.name}' takes {takes}; {remedy}"
        )


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Input, ...]
    batch_size: int | None  # Where the model fixes it.
    unfed: tuple[Input, ...] = ()  # Inputs that keep their defaults.
    whole_runs: bool = False  # Whether a sample is a whole run, so that no input has a row for it.
    is_settled: bool = False  # Whether data has shown how it is to be read.
    tokens: TokenInputs | None = None
    predicts_tokens: bool = False  # Whether it is a language model.
    head_size: int | None = None  # The last axis of its caches, where the inputs leave that open.

    @classmethod
    def of(cls, inputs: Sequence[Input], unfed: Sequence[Input] = ()) -> Self:
        """What the declared shapes suggest."""
        with_axes = [spec.dims for spec in inputs if spec.dims]
        batch = next((dims[0] for dims in with_axes if len(dims) > 1), with_axes[0][0] if with_axes else "?")
        if isinstance(batch, str) and any(_forces_single_samples(dims, batch) for dims in with_axes):
            batch = 1
        inputs = tuple(replace(spec, batched=_is_batched(spec.dims, batch)) for spec in inputs)
        if not any(spec.batched for spec in inputs):
            batch = 1
        return cls(inputs, batch if isinstance(batch, int) else None, tuple(unfed))

    @property
    def names(self) -> list[str]:
        return [spec.name for spec in self.inputs]

    @property
    def accepted_names(self) -> list[str]:
        return [spec.name for spec in (*self.inputs, *self.unfed)]

    @property
    def needed_names(self) -> list[str]:
        """The inputs that the data must hold. The others follow from token ids."""
        derivable = () if self.tokens is None else self.tokens.derivable
        return [name for name in self.names if name not in derivable]

    @property
    def reads_text(self) -> bool:
        return self.tokens is not None and self.needed_names == [self.tokens.ids]

    def fed(self, names: Collection[str]) -> Self:
        """With those of the inputs that have a default for which the data has arrays."""
        given = [spec for spec in self.unfed if spec.name in names]
        new = self.of([*self.inputs, *given], [spec for spec in self.unfed if spec.name not in names])
        return replace(self, inputs=new.inputs, batch_size=new.batch_size, unfed=new.unfed)

    def in_whole_runs(self) -> Self:
        inputs = tuple(replace(spec, batched=False) for spec in self.inputs)
        return replace(self, inputs=inputs, batch_size=1, whole_runs=True)

    def only_input(self, source: str, remedy: str) -> Input:
        if len(self.needed_names) > 1:
            names = ", ".join(f"'{name}'" for name in self.names)
            raise QuantizeError(f"{source} can feed one input only, but the model has {names}; {remedy}")
        return self.inputs[self.names.index(self.needed_names[0])]


def signature_of(values: Sequence[ir.Value], masks: Collection[str] = ()) -> Signature:
    """The inputs named in `masks` may hold -inf."""

    def input_of(value: ir.Value) -> Input:
        return Input(name_of(value), _dtype_of(value), _dims_of(value), value.name in masks)

    required = [input_of(value) for value in values if not value.is_initializer()]
    if not required:
        raise QuantizeError("the model has no inputs to feed; export it with its input as a graph input")
    tokens = TokenInputs.among([value for value in values if not value.is_initializer()])
    unfed = [input_of(value) for value in values if value.is_initializer() and _takes_numbers(value)]
    signature = Signature.of(required, unfed)
    shared = None if tokens is None else tokens.cache_positions
    inputs = tuple(replace(spec, batched=False) if spec.name == shared else spec for spec in signature.inputs)
    return replace(signature, inputs=inputs, tokens=tokens)


def fits(shape: tuple[int, ...], dims: Dims) -> bool:
    return len(shape) == len(dims) and all(
        isinstance(dim, str) or dim == size for size, dim in zip(shape, dims, strict=True)
    )


def show(dims: Dims) -> str:
    return f"[{', '.join(map(str, dims))}]"


def _forces_single_samples(dims: Dims, batch: str) -> bool:
    """A batch of 1 baked into one input, or a recurrent state such as [layers, batch, hidden]."""
    if len(dims) < 2 or isinstance(dims[0], str):
        return False
    return dims[0] == 1 or (batch != "?" and batch in dims)


def _is_batched(dims: Dims | None, batch: int | str) -> bool:
    return dims is None or (len(dims) > 0 and (isinstance(dims[0], str) or dims[0] == batch))


def _dims_of(value: ir.Value) -> Dims | None:
    if value.shape is None:
        return None
    # Some exporters write a free dimension as -1, and a free batch size as 0.
    return tuple(
        (dim if dim > 0 or (dim == 0 and axis > 0) else "?") if isinstance(dim, int) else dim.value or "?"
        for axis, dim in enumerate(value.shape)
    )


def _takes_numbers(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and is_numeric(value.type.dtype.numpy())


def _dtype_of(value: ir.Value) -> np.dtype[Any]:
    if value.dtype is None or not _takes_numbers(value):
        raise QuantizeError(
            f"the model's input '{value.name}' has type {value.type}, which cannot be fed from data; "
            "export the part of the model that takes tensors of numbers"
        )
    return value.dtype.numpy()


def _shape_remedy(shape: tuple[int, ...], dims: Dims) -> str:
    if shape == (0,):
        return "it has no samples, so give at least one"
    if len(shape) == len(dims) == 4:
        _, first, second, third = shape
        if third <= 4 and fits((third, first, second), dims[1:]):
            return "the data is NHWC and the model NCHW, so apply transpose(0, 3, 1, 2)"
        if first <= 4 and fits((second, third, first), dims[1:]):
            return "the data is NCHW and the model NHWC, so apply transpose(0, 2, 3, 1)"
    if len(shape) == len(dims) - 1:
        if len(dims) == 4 and dims[1] == 1 and shape[0] != 1 and fits(shape[1:], dims[2:]):
            return "the channel axis is missing, so add it with array[:, None]"
        if fits(shape, dims[1:]):
            return "the sample axis is missing, so add it with array[None]"
        if len(dims) == 4 and dims[3] == 1 and fits(shape[1:], dims[1:3]):
            return "the channel axis is missing, so add it with array[..., None]"
    if fits(shape[1:], dims):
        return "it has one axis too many, so join batches with np.concatenate instead of np.stack"
    return "give samples of the model's shape, one after another on axis 0"
