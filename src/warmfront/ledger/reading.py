"""Reads calls back from a ledger: all of them, or each as it arrives."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from sys import intern
from typing import Any

import msgspec
from sqlalchemy import ColumnElement, Connection, Row, bindparam, func, select
from sqlalchemy.exc import SQLAlchemyError

from warmfront.bounded import trim
from warmfront.cache.call import Call
from warmfront.cache.prompt import Block, Piece
from warmfront.errors import InputError
from warmfront.ledger.database import Ledger, cause_of
from warmfront.ledger.records import from_record
from warmfront.ledger.schema import blocks, calls

_PAGE = 2000
_MOST_BLOCKS_FOLLOWED = 100_000
_GAP_SECONDS = 120
_MOST_GAPS = 5000
_MOST_GAPS_AT_FIRST = 500
"""Before the first row. Those that were pruned are missing too, and each is asked for again for a while."""

_Row = Row[*tuple[Any, ...]]

_decode_piece = msgspec.json.Decoder(Piece).decode
_blocks_by_key = select(blocks.c.key, blocks.c.parent, blocks.c.path, blocks.c.piece).where(
    blocks.c.key.in_(bindparam("keys", expanding=True))
)


class Tree:
    """The blocks that have been read so far."""

    def __init__(self) -> None:
        self.blocks: dict[int, Block] = {}

    def calls(self, connection: Connection, rows: Sequence[_Row]) -> list[tuple[Call, bool]]:
        """Each row's call, and whether it has finished."""
        self._load(connection, {tail for *_, tail, _ in rows})
        return [
            (_with_shared_names(from_record(record, self.blocks.get(tail))), finished)
            for _, _, finished, _, tail, record in rows
        ]

    def _load(self, connection: Connection, tails: set[int | None]) -> None:
        """Fetch the chains back to a known block, then build them forwards. One with a link missing is left out."""
        stored: dict[int, tuple[int | None, str, str]] = {}
        wanted = tails
        while keys := [key for key in wanted if key is not None and key not in self.blocks and key not in stored]:
            found = connection.execute(_blocks_by_key, {"keys": keys}).all()
            stored.update((key, (parent, path, piece)) for key, parent, path, piece in found)
            wanted = {parent for _, parent, _, _ in found}
        for key in tails:
            unbuilt = []
            while key in stored:
                parent, path, piece = stored.pop(key)
                unbuilt.append((key, path, piece))
                key = parent
            if key is None or key in self.blocks:
                block = None if key is None else self.blocks[key]
                for own_key, path, piece in reversed(unbuilt):
                    block = self.blocks[own_key] = Block.after(block, _decode_piece(piece), intern(path))


def _with_shared_names(call: Call) -> Call:
    """Copies of the same few names would be a good part of what calls take in memory."""
    call.provider, call.model, call.dialect = intern(call.provider), intern(call.model), intern(call.dialect)
    call.upstream, call.account = intern(call.upstream), intern(call.account)
    call.tenant, call.stop = call.tenant and intern(call.tenant), call.stop and intern(call.stop)
    return call


def _page(connection: Connection, condition: ColumnElement[bool], most: int = _PAGE) -> Sequence[_Row]:
    return connection.execute(select(calls).where(condition).order_by(calls.c.seq).limit(most)).all()


def read_calls(location: str | Path) -> Iterator[Call]:
    """Every call, in the order in which they ended. Those that started and never ended come last, with status 0."""
    ledger = Ledger.for_reading(location)
    tree = Tree()
    unfinished: dict[str, Call] = {}
    try:
        with ledger.engine.connect() as connection:
            last = 0
            while rows := _page(connection, calls.c.seq > last):
                last = rows[-1].seq
                for call, finished in tree.calls(connection, rows):
                    if finished:
                        unfinished.pop(call.id, None)
                        yield call
                    else:
                        unfinished[call.id] = msgspec.structs.replace(call, status=0)
        yield from unfinished.values()
    except (SQLAlchemyError, msgspec.DecodeError) as error:
        raise InputError(f"cannot read the ledger {ledger.name}: {cause_of(error)}") from None
    finally:
        ledger.close()


class Follower:
    """Gives each row once, beginning with the recent past.

    Rows can commit out of the order of their numbers, so a number that is skipped is asked for again for a while.
    """

    def __init__(
        self,
        ledger: Ledger,
        since: float,
        most_past_rows: int,
        most_blocks: int = _MOST_BLOCKS_FOLLOWED,
        page_rows: int = _PAGE,
    ) -> None:
        self._most_blocks = most_blocks
        self._page_rows = page_rows
        self._ledger = ledger
        self._since = since
        self._most_past_rows = most_past_rows
        self._tree = Tree()
        self.last: int | None = None
        """The highest row number given so far. Setting it makes the follower go on from there."""
        self.gaps: dict[int, float] = {}
        """The numbers that were skipped, with when that was noticed."""

    def poll(self, other_than: str = "") -> list[tuple[Call, bool]] | None:
        """Some new calls, each with whether it has finished, but none whose id starts with `other_than`.

        None once there are no new rows at all.
        """
        with self._ledger.engine.connect() as connection:
            if self.last is None:
                self.last = row_before(connection, self._since, self._most_past_rows)
            now = time.monotonic()
            self.gaps = {seq: noticed for seq, noticed in self.gaps.items() if now - noticed < _GAP_SECONDS}
            # Asked for together, with an OR, these would make SQLite read the whole table.
            late = _page(connection, calls.c.seq.in_(list(self.gaps))) if self.gaps else ()
            rows = [*late, *_page(connection, calls.c.seq > self.last, self._page_rows)]
            theirs = [row for row in rows if not (other_than and row.id.startswith(other_than))]
            found = self._tree.calls(connection, theirs)
        for row in rows:
            self.gaps.pop(row.seq, None)
            self.gaps.update(dict.fromkeys(range(max(self.last + 1, row.seq - _MOST_GAPS), row.seq), now))
            self.last = max(self.last, row.seq)
        trim(self.gaps, _MOST_GAPS)
        trim(self._tree.blocks, self._most_blocks)
        return found if rows else None


def newest_row(connection: Connection) -> int:
    return int(connection.scalar(select(func.max(calls.c.seq))) or 0)


def row_before(connection: Connection, since: float, most_rows: int | None = None) -> int:
    """The number after which the calls from `since` on begin, among the newest `most_rows`.

    Others may be writing meanwhile. So it is the number of a row that is there, and not of one that has yet to commit.
    """
    newest = newest_row(connection)
    recent = [] if most_rows is None else [calls.c.seq > newest - most_rows]
    first = connection.scalar(select(func.min(calls.c.seq)).where(calls.c.time >= since, *recent))
    if first is None:
        return newest
    earlier = connection.scalar(select(func.max(calls.c.seq)).where(calls.c.seq < first))
    return int(max(earlier or 0, first - _MOST_GAPS_AT_FIRST))
