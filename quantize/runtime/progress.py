"""How long stages say how far they are."""

from collections.abc import Iterable, Iterator

from quantize.data import Batch


class Progress:
    """Shows nothing. The command passes one that draws bars."""

    def start(self, description: str, total: int) -> None:
        """A new stage begins."""

    def advance(self, amount: int, remark: str = "") -> None:
        """The stage has come this much further."""

    def over_batches(self, batches: Iterable[Batch], samples: int, description: str) -> Iterator[Batch]:
        self.start(description, samples)
        for batch in batches:
            yield batch
            self.advance(batch.count)


QUIET = Progress()
