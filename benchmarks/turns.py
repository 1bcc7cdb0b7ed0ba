"""Contestants take turns within one run, so that a slow minute of the machine costs them all alike."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

Timer = Callable[[], float]
# Without these glibc hands large tensors back to the system, and each step faults their pages in again.
TUNED_ALLOCATOR = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(16 << 30),
    "MALLOC_TOP_PAD_": str(256 << 20),
}
# Long enough for the threads of the previous contestant to stop spinning.
_PAUSE_SECONDS = 0.03


def timer(work: Callable[[], object], least_seconds: float = 0.0) -> Timer:
    """Each call gives the median time of the work, which it repeats for that long."""

    def measure() -> float:
        seconds: list[float] = []
        while not seconds or sum(seconds) < least_seconds:
            start = time.perf_counter()
            work()
            seconds.append(time.perf_counter() - start)
        return statistics.median(seconds)

    return measure


def take_turns(timers: Mapping[str, Timer], rounds: int) -> dict[str, list[float]]:
    """The seconds of each contestant in each round, after one round to warm up."""
    seconds: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(rounds + 1):
        for name, measure in timers.items():
            time.sleep(_PAUSE_SECONDS)
            seconds[name].append(measure())
    return {name: each[1:] for name, each in seconds.items()}


def ratio(above: Sequence[float], below: Sequence[float]) -> str:
    """The median over the rounds, and the least and the greatest."""
    ratios = [a / b for a, b in zip(above, below, strict=True)]
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"


def milliseconds(seconds: Sequence[float]) -> str:
    return f"{1e3 * statistics.median(seconds):.5g} ms"


def peak_megabytes() -> float:
    """Linux's figure for this program. That of getrusage starts from the parent's."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024 / 1e6


class Contestant:
    """A process of its own, so that its peak memory is its own too. The module must call `serve`."""

    def __init__(self, module: str, arguments: Sequence[object], environment: Mapping[str, str]) -> None:
        command = [sys.executable, "-m", module, *map(str, arguments)]
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | dict(environment),
        )
        self.megabytes, self.steps = 0.0, 0
        self()

    def __call__(self) -> float:
        assert self._process.stdin and self._process.stdout
        print(file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        if not answer:
            raise SystemExit(f"{self._process.args!r} failed")
        seconds, megabytes, steps = answer.split()
        self.megabytes, self.steps = float(megabytes), int(steps)
        return float(seconds)

    def close(self) -> None:
        self._process.communicate()


def serve(step: Callable[[], object]) -> None:
    """Take a turn for each line of standard input."""
    results: list[object] = []
    measure = timer(lambda: results.append(step()), least_seconds=0.3)
    for _ in sys.stdin:
        print(measure(), peak_megabytes(), len(results), flush=True)
