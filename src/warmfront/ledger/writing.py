"""Appends calls to a ledger from a thread of its own, so that no request waits for a disk or a database.

A ledger that is locked or frozen does not fail a write, but holds it up. A second thread then moves the queue to the
spool, so that it neither grows nor dies with the process.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import msgspec
from sqlalchemy import JSON, Column, Table, Text, bindparam, cast, column, func, select, true
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import SQLAlchemyError

from warmfront.bounded import trim
from warmfront.cache.call import Call
from warmfront.cache.prompt import Block
from warmfront.durations import HOUR
from warmfront.ledger.database import Ledger, cause_of
from warmfront.ledger.records import to_record
from warmfront.ledger.schema import blocks, calls
from warmfront.ledger.spool import Batch, Spool

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_RETRIES = 1.0
_SECONDS_TO_SPOOL = 0.5
_SECONDS_TO_REPORT = 10.0
_MOST_BLOCKS_REMEMBERED = 100_000
_REMEMBERED_SECONDS = HOUR  # Shorter than any retention, so a block that is taken to be stored has not been pruned.

_encode = msgspec.json.Encoder().encode


class Writer:
    def __init__(self, ledger: Ledger, interval: float = 0.25) -> None:
        self.trouble: str | None = None
        """Why rows are not reaching the ledger, while they are not."""
        self.spool = Spool(ledger.name)
        self._ledger = ledger
        self._queue: deque[tuple[Call, bool]] = deque()
        self._stored: dict[int, float] = {}
        self._retry_at = 0.0
        self._writing_since: float | None = None
        self._taking = threading.Lock()
        """Held from taking a batch until no later one can overtake it."""
        self.flushing = threading.Lock()
        """Held while the ledger is in use."""
        self._closing = threading.Event()
        new_blocks = _insert_from_json(ledger, blocks, list(blocks.columns))
        self._add_blocks = new_blocks.on_conflict_do_update(
            index_elements=["key"], set_={"last_use": new_blocks.excluded.last_use}
        )
        self._add_calls = _insert_from_json(ledger, calls, list(calls.columns)[1:]).on_conflict_do_nothing()
        self._threads = [
            threading.Thread(target=self._repeat, args=(self.flush, interval), name="warmfront-ledger", daemon=True),
            threading.Thread(
                target=self._repeat, args=(self._relieve, _SECONDS_TO_SPOOL), name="warmfront-spool", daemon=True
            ),
        ]
        for thread in self._threads:
            thread.start()

    def append(self, call: Call, *, finished: bool = True) -> None:
        """The call must not change afterwards."""
        self._queue.append((call, finished))

    def flush(self) -> None:
        """Write what is queued, or spool it if the ledger cannot be written."""
        with self.flushing:
            with self._taking:
                batch = self._take_batch()
            if time.monotonic() >= self._retry_at or self._closing.is_set():
                self._writing_since = time.monotonic()
                try:
                    self.spool.drain(self._insert)
                    self._insert(batch)
                except SQLAlchemyError as error:
                    self._report(cause_of(error))
                    self._retry_at = time.monotonic() + _SECONDS_BETWEEN_RETRIES
                else:
                    return self._report(None)
                finally:
                    self._writing_since = None
            if batch.calls:
                self.spool.add(batch)
            return None

    def close(self) -> None:
        self._closing.set()
        for thread in self._threads:
            thread.join()
        self.flush()

    def _repeat(self, step: Callable[[], None], seconds: float) -> None:
        while not self._closing.wait(seconds):
            try:
                step()
            except Exception:
                log.exception("some calls could not be recorded")

    def _relieve(self) -> None:
        if (since := self._writing_since) is None:
            return
        held_up = time.monotonic() - since
        if held_up > _SECONDS_TO_SPOOL:
            with self._taking:
                if (batch := self._take_batch()).calls:
                    self.spool.add(batch)
        if held_up > _SECONDS_TO_REPORT and not self.trouble:
            self._report("it does not answer")

    def _take_batch(self) -> Batch:
        batch = Batch()
        for _ in range(len(self._queue)):
            try:
                self._add_call(batch, *self._queue.popleft())
            except (ValueError, TypeError, OverflowError):
                log.exception("a call could not be recorded")
        trim(self._stored, _MOST_BLOCKS_REMEMBERED)
        return batch

    def _add_call(self, batch: Batch, call: Call, finished: bool) -> None:
        tail = call.prompt.tail if call.prompt else None
        batch.calls.append((call.id, finished, call.time, tail.key if tail else None, to_record(call)))
        if tail:
            self._add_new_blocks(batch, tail, call.time)

    def _add_new_blocks(self, batch: Batch, tail: Block, now: float) -> None:
        block: Block | None = tail
        while block and now - self._stored.get(key := block.key, -_REMEMBERED_SECONDS) >= _REMEMBERED_SECONDS:
            self._stored[key], parent = now, block.parent
            batch.blocks[key] = (key, parent.key if parent else None, now, block.path, block.piece)
            block = parent

    def _insert(self, batch: Batch) -> None:
        """Safe to repeat: a call that is there already is left alone."""
        if not batch.calls:
            return
        with self._ledger.engine.begin() as connection:
            if batch.blocks:
                # In key order, so that two writers cannot each hold a row that the other waits for.
                rows = sorted(batch.blocks.values(), key=itemgetter(0))
                connection.execute(self._add_blocks, {"rows": _encode(rows).decode()})
            connection.execute(self._add_calls, {"rows": _encode(batch.calls).decode()})

    def _report(self, trouble: str | None) -> None:
        if trouble and not self.trouble:
            log.error("cannot write the ledger (%s): requests still flow, and their rows are kept for later", trouble)
        elif self.trouble and not trouble:
            log.info("the ledger can be written again, and has caught up")
        self.trouble = trouble


def _insert_from_json(ledger: Ledger, table: Table, columns: list[Column[Any]]) -> sqlite.Insert | postgresql.Insert:
    """Takes all its `rows` as one JSON array.

    A driver lets go of the interpreter for each statement, and a thread can wait milliseconds to get it back from a
    busy relay. With a statement for each row, the ledger would fall behind just when there is most to record.
    """
    text = bindparam("rows", type_=Text)
    elements = func.json_each(text) if ledger.is_file else func.json_array_elements(cast(text, JSON))
    row = elements.table_valued(column("value", JSON)).c.value
    values = select(*(cast(row[index].as_string(), one.type) for index, one in enumerate(columns)))
    # Without a WHERE, SQLite would read the ON of ON CONFLICT as part of a join.
    return ledger.insert(table).from_select(columns, values.where(true()))
