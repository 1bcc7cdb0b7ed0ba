"""Progress reports from long stages."""

from collections.abc import Iterable, Iterator

from quantize.data import Batch


class Progress:
    """A reporter that shows nothing. The command passes a subclass that draws bars or prints lines."""

    def start(self, description: str, total: int) -> None:
        """Report that a stage with this much work begins."""

    def advance(self, amount: int, remark: str = "") -> None:
        """Report that this much more of the stage is done."""

    def over_batches(self, batches: Iterable[Batch], samples: int, description: str) -> Iterator[Batch]:
        self.start(description, samples)
        for batch in batches:
            yield batch
            self.advance(batch.count)


QUIET = Progress()
