"""Rows that wait for the ledger to come back: in private files, or in memory when the disk is full too."""

import logging
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
from blake3 import blake3
from msgspec import Struct, field

from warmfront.cache.prompt import Piece
from warmfront.config import data_folder
from warmfront.private import open_private

log = logging.getLogger(__name__)

_MOST_BYTES_IN_MEMORY = 128 * 2**20
_FILES_AT_ONCE = 100


class Batch(Struct):
    """Rows, with their values in the order of the table's columns."""

    blocks: dict[int, tuple[int, int | None, float, str, Piece]] = {}
    calls: list[tuple[str, bool, float, int | None, str]] = []
    begun: int = field(default_factory=time.time_ns)
    """Batches are stored in this order, even if an earlier one is spooled after a later one."""


_decode = msgspec.json.Decoder(Batch).decode


class Spool:
    """One thread may add while another drains."""

    def __init__(self, ledger_name: str) -> None:
        self.lost = 0
        """Rows that were given up, because neither the ledger, the disk nor memory had room."""
        self._folder = data_folder() / "spool" / blake3(ledger_name.encode()).hexdigest(8)
        self._in_memory: deque[bytes] = deque()
        self._bytes_in_memory = 0
        self._counting = threading.Lock()
        self._may_have_files = True

    def add(self, batch: Batch) -> None:
        encoded = msgspec.json.encode(batch)
        draft = self._folder / f"{batch.begun}-{secrets.token_hex(4)}.draft"
        try:
            open_private(draft).close()
            draft.write_bytes(encoded)
            draft.rename(draft.with_suffix(".json"))
            self._may_have_files = True
        except OSError:
            with suppress(OSError):
                draft.unlink()
            with self._counting:
                self._hold(encoded, len(batch.calls))

    def drain(self, insert: Callable[[Batch], None]) -> None:
        """Hand over all rows, those of earlier runs included, and forget them once `insert` has returned."""
        if self._may_have_files:
            self._may_have_files = False
            try:
                self._drain_files(insert)
            except OSError as error:
                log.error("rows that wait in %s cannot be moved to the ledger: %s", self._folder, error.strerror)
            except Exception:
                self._may_have_files = True
                raise
        while self._in_memory:
            insert(_decode(self._in_memory[0]))
            with self._counting:
                self._bytes_in_memory -= len(self._in_memory.popleft())

    def _drain_files(self, insert: Callable[[Batch], None]) -> None:
        paths = sorted(self._folder.glob("*.json"))
        for start in range(0, len(paths), _FILES_AT_ONCE):
            some = paths[start : start + _FILES_AT_ONCE]
            insert(_merged(some))
            for path in some:
                path.unlink(missing_ok=True)

    def _hold(self, batch: bytes, rows: int) -> None:
        if self._bytes_in_memory + len(batch) > _MOST_BYTES_IN_MEMORY:
            if not self.lost:
                log.error("no room is left for rows that wait for the ledger: new calls go unrecorded")
            self.lost += rows
        else:
            self._in_memory.append(batch)
            self._bytes_in_memory += len(batch)


def _merged(paths: list[Path]) -> Batch:
    merged = Batch()
    for path in paths:
        try:
            batch = _decode(path.read_bytes())
        except FileNotFoundError:
            continue  # Another worker has taken it.
        except msgspec.DecodeError:
            log.error("%s is damaged, and has been set aside", path)
            path.rename(path.with_suffix(".damaged"))
            continue
        merged.blocks |= batch.blocks
        merged.calls += batch.calls
    return merged
