"""Settings of the whole process that suit a relay. Only `warmfront serve` makes them, as the process is its own."""

import gc
import sys
from contextlib import suppress

_OPEN_FILES = (10_240, 2**20)
"""Limits to try in turn. macOS may refuse any above the first, whatever it gives as its hard limit."""
_OBJECTS_BETWEEN_COLLECTIONS = 20_000
_LARGEST_REUSED = 8 * 2**20


def allow_many_connections() -> None:
    """An open request takes two files, and a shell allows only 1,024, or 256 on macOS, until more are asked for."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        for wanted in _OPEN_FILES:
            with suppress(ValueError, OSError):
                limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
                resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, limit), hard))


def settle_memory() -> None:
    """Call this once the gateway has started."""
    # What is loaded by now lives for ever, and a request leaves hardly any cycles, so collections find little.
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    # glibc hands each large buffer back to the system, and faults it in again, until it has seen a larger one freed.
    bytes(_LARGEST_REUSED)
