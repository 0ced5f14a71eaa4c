"""How tensor parallelism divides a tensor among the ranks.

Every matrix is cut between its rows, and each expert goes whole to one rank. So no sum is split: a rank's slice is
one stretch of a file in any format, and the ranks compute the very numbers that one process would. The price is
that the last matrix of a block gathers its inputs as well as its results.
"""

from collections.abc import Iterable
from typing import NamedTuple

MAX_RANKS = 16  # on one machine


class Split(NamedTuple):
    """Consecutive rows of a tensor that the ranks divide in whole units, such as heads."""

    units: str  # their name, for an error message
    num_units: int
    unit_size: int = 1  # in rows
    may_repeat: bool = False  # with fewer units than ranks, neighbouring ranks hold the same one

    @property
    def size(self) -> int:
        return self.num_units * self.unit_size

    def divides_among(self, num_ranks: int) -> bool:
        return self.num_units % num_ranks == 0 or (self.may_repeat and num_ranks % self.num_units == 0)


class Shard(NamedTuple):
    """One rank's share of a model."""

    rank: int = 0
    size: int = 1

    def of(self, num_units: int) -> range:
        first = self.rank * num_units // self.size
        return range(first, first + max(num_units // self.size, 1))

    def of_table(self, num_rows: int) -> range:
        """Rows of an embedding. All shares have one size, so the last may overlap the one before."""
        count = -(-num_rows // self.size)
        first = min(self.rank * count, num_rows - count)
        return range(first, first + count)

    def rows(self, splits: Iterable[Split]) -> list[range]:
        """This rank's rows of a tensor that consists of these splits."""
        runs, offset = [], 0
        for split in splits:
            units = self.of(split.num_units)
            runs.append(range(offset + units.start * split.unit_size, offset + units.stop * split.unit_size))
            offset += split.size
        return runs
