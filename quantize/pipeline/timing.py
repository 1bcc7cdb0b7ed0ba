"""Times an export against the float file, and warns if it is slower."""

import logging
import time
from pathlib import Path

import onnxruntime as ort

from quantize.data import Batch, Samples
from quantize.data.tokens import is_present
from quantize.diagnosis.files import QuantizedFile
from quantize.diagnosis.kernels import slow_layers
from quantize.metrics.comparison import default_session
from quantize.metrics.generation import time_tokens
from quantize.metrics.latency import Latency, time_in_turns
from rewrites.errors import QuantizeError, quoted

# An export is slower if it exceeds float by this ratio, and by this many ms for the batch or for each sample.
_SLOWER, _LEAST_LOSS_MS, _LEAST_LOSS_PER_SAMPLE_MS = 1.2, 1.0, 0.05
_BATCH_SECONDS, _LARGEST_BATCH = 0.02, 64
# The times for a batch, and for a decoder those for one more token.
Timing = tuple[Latency | None, Latency | None]

_FOR_LANGUAGE = ": blocks are fast only for a few tokens at a time, and integers only in wide layers"
_processor_time = time.thread_time

logger = logging.getLogger("onnx_qat")


def time_export(original: Path, path: Path, samples: Samples, seconds_per_sample: float) -> Timing:
    """Both files get one thread, whose CPU time is least disturbed. onnxruntime may refuse the float one."""
    size = min(max(int(_BATCH_SECONDS / seconds_per_sample), 1), _LARGEST_BATCH, len(samples))
    batch = next(samples.batches(range(size), size))
    try:
        sessions = default_session(original, 1), default_session(path, 1)
        *_, latency = time_in_turns(*sessions, batch, _processor_time)
        is_first_step = _takes_only_first_step(sessions[1], samples)
        token_latency = time_tokens(*sessions, samples, _processor_time)
    except QuantizeError:
        return None, None
    del sessions
    least_loss = min(_LEAST_LOSS_MS, _LEAST_LOSS_PER_SAMPLE_MS * latency.batch_size)
    # A decoder spends most of its time on single tokens.
    is_slower = min(latency.ratio, (token_latency or latency).ratio) > _SLOWER
    if is_slower and not is_first_step and latency.quantized_ms - latency.float_ms > least_loss:
        logger.warning(
            "the export takes %.1f times as long as the float model on this machine%s",
            latency.ratio,
            _FOR_LANGUAGE if samples.signature.predicts_tokens else _cause(path, batch),
        )
    return latency, token_latency


def _takes_only_first_step(session: ort.InferenceSession, samples: Samples) -> bool:
    """Whether it is a decoder that fills caches for another file, and so runs once for a whole text."""
    tokens = samples.signature.tokens
    return tokens is not None and not tokens.caches and any(is_present(y.name) for y in session.get_outputs())


def _cause(path: Path, batch: Batch) -> str:
    try:
        layers, lack_kernels = slow_layers(QuantizedFile(path), batch)
    except QuantizeError:
        return ""
    if not layers:
        return ""
    if lack_kernels:
        return f": onnxruntime has no integer kernel for {quoted(layers)}; try 8-bit activations there, or --skip"
    return f": its slowest layers are {quoted(layers[:3])}; it is smaller, but integers gain it no time here"
