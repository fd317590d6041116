"""A ledger as a log. SQLAlchemy is slow to import, so it waits until one is met."""

from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, NamedTuple

from warmfront.cache.call import Call

if TYPE_CHECKING:
    from warmfront.ledger.pruning import Pruned

SQLITE = b"SQLite format 3\0"


class Rows(NamedTuple):
    calls: list[Call]
    pruned: "Pruned | None"


def read_ledger(location: str) -> Rows:
    from warmfront.ledger import read_calls
    from warmfront.ledger.pruning import pruned_so_far

    return Rows(list(read_calls(location)), pruned_so_far(location))


def read_copy(chunks: Iterable[bytes]) -> Rows:
    """For a ledger that was compressed or piped, as SQLite reads only files."""
    with TemporaryDirectory() as folder:
        copy = Path(folder, "ledger.db")
        with copy.open("wb") as file:
            file.writelines(chunks)
        return read_ledger(str(copy))
