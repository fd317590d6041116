"""Prunes the ledger, if the operator has said for how long to keep calls."""

import asyncio
import logging

from sqlalchemy.exc import SQLAlchemyError

from warmfront.durations import HOUR
from warmfront.ledger.database import cause_of
from warmfront.ledger.pruning import prune
from warmfront.runtime.core import Runtime

log = logging.getLogger(__name__)


async def keep_house(runtime: Runtime) -> None:
    while True:
        if days := runtime.settings.keep_days:
            try:
                if rows := await asyncio.to_thread(prune, runtime.ledger, runtime.catalog, runtime.clock(), days):
                    log.info("folded %d rows of over %d days ago into daily totals", rows, days)
            except SQLAlchemyError as error:
                log.warning("the ledger could not be pruned this time: %s", cause_of(error))
        await asyncio.sleep(HOUR)
