"""Images that a function of the user's turns into samples."""

import numpy as np

from quantize.data.conversion import check_values, require_numbers
from quantize.data.decoding import decode
from quantize.data.image_files import ImageSource
from quantize.data.image_options import Preprocess
from quantize.data.python_objects import as_array
from quantize.data.rows import MemoryRows
from quantize.data.signature import Input, fits, show
from rewrites.errors import QuantizeError, one_line
from rewrites.values import Array


class PreprocessedRows:
    """The function runs whenever an image is asked for. Its result for the first one sets the samples' shape."""

    def __init__(self, files: ImageSource, spec: Input, preprocess: Preprocess, channels: int) -> None:
        self._files, self._spec, self._preprocess, self._channels = files, spec, preprocess, channels
        self.dtype = spec.dtype
        self.shape: tuple[int, ...] = (len(files.names), *self._sample(files.names[0]).shape)

    def take(self, rows: Array) -> Array:
        taken = np.empty((len(rows), *self.shape[1:]), self.dtype)
        for position, row in enumerate(rows):
            name = self._files.names[row]
            sample = self._sample(name)
            if sample.shape != self.shape[1:]:
                raise QuantizeError(
                    f"preprocess returns the shape {show(sample.shape)} for '{name}', but "
                    f"{show(self.shape[1:])} for '{self._files.names[0]}'; resize all images to one size"
                )
            taken[position] = sample
        return taken

    def _sample(self, name: str) -> Array:
        image = decode(self._files, name, self._channels, keeps_depth=True)
        try:
            sample = as_array(self._preprocess(image))
        except Exception as error:
            raise QuantizeError(
                f"preprocess fails on '{name}' ({type(error).__name__}: {one_line(error)}); "
                "it must take a Pillow image and return an array"
            ) from error
        what, dims = f"the result of preprocess for '{name}'", self._spec.dims
        if sample.dtype.hasobject:
            raise QuantizeError(f"{what} is not an array of numbers; return one sample as an array")
        require_numbers(sample.dtype, what)
        if dims is not None:
            if sample.ndim == len(dims) and sample.shape[:1] == (1,):
                sample = sample[0]
            if not fits(sample.shape, dims[1:]):
                raise self._spec.wrong_shape(sample.shape, what, f"return one sample, {show(dims[1:])}")
        check_values(MemoryRows(sample[None]), self.dtype, what)
        return sample
