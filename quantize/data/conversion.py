"""Which values are usable, and which conversions keep them."""

from typing import Any

import ml_dtypes
import numpy as np

from quantize.data.rows import Rows, ZeroRows, chunks
from rewrites.errors import QuantizeError
from rewrites.values import Array

_ONLY_IN_MASKS = ", as only a mask that reaches no layer and no quantizer may hold it"


def is_floating(dtype: np.dtype[Any]) -> bool:
    return bool(dtype.kind == "f" or dtype == ml_dtypes.bfloat16)


def is_numeric(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biu" or is_floating(dtype)


def stored_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """NumPy's files have no name for bfloat16, and call it two bytes of no type."""
    is_untyped = dtype.type is np.void and dtype.names is None
    return np.dtype(ml_dtypes.bfloat16) if is_untyped and dtype.itemsize == 2 else dtype


def require_numbers(dtype: np.dtype[Any], what: str) -> None:
    if dtype.hasobject:
        raise QuantizeError(
            f"{what} holds Python objects, and pickled data is never loaded; give an array of numbers, "
            "with samples of unlike shapes in separate files or batches"
        )
    if dtype.kind in "SUT":
        raise QuantizeError(f"{what} holds strings; give numbers, such as class indices or token ids")
    if not is_numeric(dtype):
        raise QuantizeError(f"{what} has type {dtype}; give an array of real numbers")


def lost_in_conversion(values: Array, dtype: np.dtype[Any]) -> Array:
    """Where finite values do not survive. A float may be rounded to a narrower float, but not overflow."""
    with np.errstate(all="ignore"):
        converted = values.astype(dtype)
        if not is_floating(dtype):
            return np.asarray(converted != values)
        overflowed: Array = ~np.isfinite(converted) & np.isfinite(values)
        return (
            overflowed
            if is_floating(values.dtype)
            else overflowed | (converted.astype(values.dtype) != values)
        )


def check_values(rows: Rows, dtype: np.dtype[Any], what: str, is_mask: bool = False) -> None:
    """Refuse NaN, infinity and whatever `dtype` cannot hold. A mask may hold -inf."""
    if isinstance(rows, ZeroRows):
        return
    if rows.dtype == dtype and not is_floating(dtype):
        rows.take(
            np.arange(0)
        )  # A compressed array is unpacked, and shows any damage, before the work starts.
        return
    for start, values in chunks(rows):
        if is_floating(values.dtype) and not (usable := np.isfinite(values)).all():
            if is_mask:
                usable |= values == -np.inf
            if not usable.all():
                row, value = _first(values, ~usable)
                raise QuantizeError(
                    f"{what} holds {'NaN' if np.isnan(value) else value} in sample {start + row}; "
                    f"remove or repair that sample{_ONLY_IN_MASKS if value == -np.inf else ''}"
                )
        if values.dtype != dtype and (lost := lost_in_conversion(values, dtype)).any():
            row, value = _first(values, lost)
            raise QuantizeError(
                f"{what} holds the {values.dtype.name} value {value} in sample {start + row}, which would be "
                f"lost in converting to {dtype.name}; give values that {dtype.name} can hold"
            )


def _first(values: Array, where: Array) -> tuple[int, Any]:
    position = np.unravel_index(np.argmax(where), where.shape)
    return int(position[0]), values[position]
