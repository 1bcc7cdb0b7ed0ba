"""The batches that this rank trains and validates on."""

import math
from collections.abc import Iterator
from dataclasses import replace

from quantize.data import Batch, Samples
from quantize.runtime.ranks import Ranks
from quantize.training.options import TrainOptions
from quantize.training.split import Split

_PROBE_SAMPLES = 32
# The validation samples are compared in at most this many groups.
_MOST_GROUPS = 128


class SampleFeed:
    """The `Feed` of a whole model's training."""

    def __init__(
        self,
        samples: Samples,
        validation: Samples | None,
        split: Split,
        options: TrainOptions,
        ranks: Ranks,
    ) -> None:
        self.samples, self.split = samples, split
        self._validation, self._ranks = validation, ranks
        self.batch_size = options.batch_size_for(samples, ranks.size)
        # This many samples go through the model at once, unless the model fixes its batch size.
        self._part_size = options.micro_batch_size or self.batch_size
        self._unit = len(next(samples.batches([0], 1)).places)
        self._order = split.batches(self.batch_size)

    @property
    def is_uniform(self) -> bool:
        return self.samples.uniform

    @property
    def validation_size(self) -> int:
        return len(self.split.validation)

    def probes(self) -> list[Batch]:
        """Return a few training samples, the same on every rank."""
        return list(
            self._in_parts(
                self.samples, self.split.training[: self.samples.within_tokens(_PROBE_SAMPLES)].tolist()
            )
        )

    def single_probes(self, most: int) -> list[Batch]:
        """Return training samples one to a batch, so that nothing depends on ranks or micro-batches."""
        indices = self.split.training[: self.samples.within_tokens(most, 1024)].tolist()
        return [replace(batch, places=()) for batch in self.samples.batches(indices, 1)]

    def skip(self, steps: int) -> None:
        for _ in range(steps):
            next(self._order)

    def example(self) -> list[Batch]:
        return self._parts(next(self.split.batches(self.batch_size)))

    def next_batch(self) -> list[Batch]:
        """Return this rank's share of the next batch, split into micro-batches."""
        return self._parts(next(self._order))

    def _parts(self, indices: list[int]) -> list[Batch]:
        return list(self.samples.batches(self._ranks.share_of(indices, self._unit), self._part_size))

    def in_place_of_next_batch(self, batch: Samples) -> list[Batch]:
        """Skip the next batch, and split the caller's instead. Its rows get no places, so the teacher caches none."""
        self.skip(1)
        return [replace(part, places=()) for part in batch.batches(range(len(batch)), self._part_size)]

    def validation(self) -> Iterator[Batch]:
        own = list(self._ranks.share_of(self.split.validation, self._unit))
        if self._validation is None:
            return self._in_parts(self.samples, own)
        # Negative table numbers keep these samples apart from the training samples in the teacher's cache.
        return (
            replace(batch, places=tuple((~table, row) for table, row in batch.places))
            for batch in self._in_parts(self._validation, own)
        )

    def validation_groups(self, smallest: int) -> Iterator[Batch]:
        """Yield the validation samples of all ranks, in many small batches."""
        size = max(self.validation_size // _MOST_GROUPS, smallest)
        batches = (self._validation or self.samples).batches(self.split.validation, size)
        # Without places the teacher keeps nothing, so a run goes on as if this had not happened.
        return (replace(batch, places=()) for batch in batches)

    def some_validation(self, most: int) -> Iterator[Batch]:
        """Yield the first validation samples, whichever rank's they are."""
        return self._in_parts(self._validation or self.samples, self.split.validation[:most])

    def _in_parts(self, samples: Samples, indices: list[int]) -> Iterator[Batch]:
        """Yield the samples in batches no larger than those that a rank trains on."""
        return samples.batches(indices, min(self._part_size, math.ceil(self.batch_size / self._ranks.size)))
