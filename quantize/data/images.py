"""Turning image files into the tensor that a model takes."""

import importlib.util
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from quantize.data.conversion import is_floating
from quantize.data.decoding import decode, has_sixteen_bits
from quantize.data.image_files import ImageSource
from quantize.data.image_options import ImageOptions
from quantize.data.preprocessed import PreprocessedRows
from quantize.data.resizing import resized
from quantize.data.rows import MemoryRows, Rows
from quantize.data.signature import Input, Signature, show
from quantize.data.tables import Table
from rewrites.errors import QuantizeError
from rewrites.values import Array

FREE_SIZE = 224
# The greatest 12-bit value becomes this, when 16 bits are scaled to 8.
_TWELVE_BIT_WHITE = 16
# The usual values of std are above this. A smaller one stretches dark pixels on purpose.
_STRETCHING_STD = 0.1


def image_table(files: ImageSource, signature: Signature, options: ImageOptions) -> Table:
    spec = signature.only_input(f"the images in {files.source}", "give an .npz file with an array for each")
    if importlib.util.find_spec("PIL") is None:
        raise QuantizeError("reading images needs Pillow; run pip install 'onnx-qat[images]'")
    # Images show how they are read, whatever other data for this model has shown.
    signature = replace(Signature.of(signature.inputs, signature.unfed), is_settled=True)
    if _takes_one_picture(spec, options):
        signature, spec = signature.in_whole_runs(), replace(spec, dims=(1, *(spec.dims or ())))
    rows: Rows
    if options.preprocess is None:
        rows = ImageRows(files, spec, options)
    else:
        rows = PreprocessedRows(files, spec, options.preprocess, _channels_or_three(spec))
    labels = None if files.labels is None else MemoryRows(files.labels)
    return Table(files.source, signature, {spec.name: rows}, labels, files.class_folders)


def _takes_one_picture(spec: Input, options: ImageOptions) -> bool:
    """Whether the input is CHW or HWC. A function of the user's may also make [N, points, 3] of an image."""
    if spec.dims is None or len(spec.dims) != 3:
        return False
    if options.preprocess is not None:
        return spec.dims[0] == 3 or (spec.dims[2] == 3 and spec.fixed_rows not in (None, 1))
    return spec.dims[0] in (1, 3) or spec.dims[2] in (1, 3)


class ImageRows:
    """Images that are decoded when they are asked for."""

    def __init__(self, files: ImageSource, spec: Input, options: ImageOptions) -> None:
        self._files, self._options = files, options
        self._channels_first, self._channels, self._height, self._width = _layout(spec)
        area = self._height, self._width
        inner = (self._channels, *area) if self._channels_first else (*area, self._channels)
        self.shape: tuple[int, ...] = (len(files.names), *inner)
        self.dtype = spec.dtype
        if not is_floating(spec.dtype):
            _check_raw_pixels(spec, options)
        if options.bgr and self._channels == 1:
            raise QuantizeError(
                f"the model's input '{spec.name}' has one channel, which is grey; leave out bgr"
            )
        self._mean = _per_channel(options.mean, "mean", 0, self._channels)
        self._std = _per_channel(options.std, "std", 1, self._channels)
        if not (self._std > 0).all():
            raise QuantizeError(f"std is {options.std}, but pixels are divided by it; give numbers above 0")

    def take(self, rows: Array) -> Array:
        taken = np.empty((len(rows), *self.shape[1:]), self.dtype)
        for position, row in enumerate(rows):
            pixels = self._decode(self._files.names[row])
            if is_floating(self.dtype):
                pixels = (pixels / np.float32(255) - self._mean) / self._std
            taken[position] = pixels if self._channels_first else pixels.transpose(1, 2, 0)
        return taken

    def lacks_high_bits(self, rows: Iterable[int]) -> bool:
        """Whether all these are 16-bit images that use 12 bits at most, and `std` does not make up for it."""
        names = (self._files.names[row] for row in rows)
        return bool((self._std > _STRETCHING_STD).all()) and all(
            has_sixteen_bits(self._files, name)
            and np.asarray(decode(self._files, name, 3)).max() <= _TWELVE_BIT_WHITE
            for name in names
        )

    def _decode(self, name: str) -> Array:
        """uint8 pixels, channels first."""
        image = decode(self._files, name, self._channels)
        image = resized(image, (self._width, self._height), self._options.resize)
        pixels = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
        return np.ascontiguousarray(pixels[::-1] if self._options.bgr else pixels)


def _channels_or_three(spec: Input) -> int:
    """A function of the user's may also feed an input that is not shaped like an image."""
    try:
        return _layout(spec)[1]
    except QuantizeError:
        return 3


def _layout(spec: Input) -> tuple[bool, int, int, int]:
    """Whether channels come first, how many there are, the height and the width."""
    dims = ("N", "C", "H", "W") if spec.dims is None else spec.dims
    if len(dims) == 4:
        channels_first = dims[1] in (1, 3) or (isinstance(dims[1], str) and dims[3] not in (1, 3))
        channels, height, width = dims[1:] if channels_first else (dims[3], dims[1], dims[2])
        if isinstance(channels, str) or channels in (1, 3):
            side = next((dim for dim in (height, width) if isinstance(dim, int)), FREE_SIZE)
            return channels_first, _fixed_or(channels, 3), _fixed_or(height, side), _fixed_or(width, side)
    raise QuantizeError(
        f"the model's input '{spec.name}' takes {show(dims)}, not NCHW, NHWC, CHW or HWC with 1 or 3 channels; "
        "prepare the images yourself and give them as an .npz file, or pass preprocess"
    )


def _fixed_or(dim: int | str, default: int) -> int:
    return dim if isinstance(dim, int) else default


def _check_raw_pixels(spec: Input, options: ImageOptions) -> None:
    if not np.can_cast(np.uint8, spec.dtype):
        raise QuantizeError(
            f"the model's input '{spec.name}' is {spec.dtype.name}, which cannot hold pixels from 0 to 255; "
            "prepare the images yourself and give them as an .npz file, or pass preprocess"
        )
    if options.mean is not None or options.std is not None:
        raise QuantizeError(
            f"the model's input '{spec.name}' is {spec.dtype.name} and gets raw pixels; "
            "leave out mean and std"
        )


def _per_channel(given: Sequence[float] | None, option: str, default: float, channels: int) -> Array:
    remedy = f"give {channels} finite number{'s' if channels > 1 else ''}, one for each channel"
    try:
        values = np.asarray([default] * channels if given is None else given, np.float32).reshape(-1, 1, 1)
    except (TypeError, ValueError) as error:
        raise QuantizeError(f"{option} is {given!r}; {remedy}") from error
    if len(values) != channels or not np.isfinite(values).all():
        raise QuantizeError(f"{option} is {given}; {remedy}")
    return values
