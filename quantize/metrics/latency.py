"""Times two sessions alternately, so that load on the machine affects both alike."""

import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass

import onnxruntime as ort

from quantize.data import Batch
from quantize.metrics.comparison import run_session

_FEWEST_TURNS, _MOST_TURNS, _ENOUGH_SECONDS = 5, 50, 0.5


@dataclass(frozen=True)
class Latency:
    """The time of each model's fastest run, which noise affects least as it only adds time."""

    batch_size: int
    float_ms: float
    quantized_ms: float

    @property
    def ratio(self) -> float:
        return self.quantized_ms / self.float_ms

    def as_json(self) -> dict[str, float]:
        return asdict(self) | {"ratio": self.ratio}

    def __str__(self) -> str:
        against = f"{self.ratio:.2f} times float's {self.float_ms:.2f} ms"
        return f"{self.quantized_ms:.2f} ms for a batch of {self.batch_size}, {against}"


def time_in_turns(
    original: ort.InferenceSession,
    quantized: ort.InferenceSession,
    batch: Batch,
    clock: Callable[[], float] = time.perf_counter,
) -> Iterator[Latency]:
    """Run the two sessions alternately, and yield the fastest times so far after each pair of runs."""

    def seconds(session: ort.InferenceSession) -> float:
        names = [each.name for each in session.get_outputs()]
        start = clock()
        run_session(session, names, batch)
        return max(clock() - start, 1e-9)

    turns: list[tuple[float, float]] = []
    while len(turns) < _FEWEST_TURNS or (len(turns) < _MOST_TURNS and sum(map(sum, turns)) < _ENOUGH_SECONDS):
        turns.append((seconds(original), seconds(quantized)))
        yield Latency(len(batch.places), *(1000 * min(each) for each in zip(*turns, strict=True)))
