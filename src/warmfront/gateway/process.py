"""The gateway as a process: its signals, and its workers.

SIGTERM and Ctrl-C stop it taking requests and let open ones finish; a second one stops it at once. SIGHUP reloads the
config file.
"""

import asyncio
import logging
import multiprocessing
import multiprocessing.connection
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path
from tempfile import TemporaryDirectory

from warmfront.config import Settings
from warmfront.errors import InputError
from warmfront.gateway import tuning
from warmfront.gateway.banner import banner
from warmfront.gateway.listening import listen
from warmfront.gateway.server import Gateway
from warmfront.ledger import Ledger, default_ledger
from warmfront.ledger.secret import load_secret
from warmfront.log_format import set_up_logging

if sys.platform == "win32":
    from asyncio import run
else:
    from uvloop import run

log = logging.getLogger(__name__)

CurrentSettings = Callable[[], Settings]

_STOPS = (signal.SIGINT, signal.SIGTERM)
_SECONDS_BETWEEN_RESTARTS = 1
_BAD_INPUT = 2


def run_gateway(current_settings: CurrentSettings) -> None:
    settings = current_settings()
    set_up_logging(settings.log_format)
    tuning.allow_many_connections()
    gateway = Gateway(settings)
    if settings.workers > 1 and (settings.engine or sys.platform == "win32"):
        raise InputError("--workers cannot be used with --gguf, or on Windows")
    with listen(settings) as listener, TemporaryDirectory(prefix="warmfront-") as folder:
        gateway.monitor_folder = Path(folder)
        if settings.workers == 1:
            run(_serve(gateway, listener, current_settings, announce=True))
        else:
            Ledger.for_writing(settings.ledger or default_ledger(), load_secret()).close()
            _Supervisor(gateway, listener, current_settings).run()


async def _serve(gateway: Gateway, listener: socket.socket, current_settings: CurrentSettings, announce: bool) -> None:
    loop, stopping = asyncio.get_running_loop(), asyncio.Event()

    def stop() -> None:
        if stopping.is_set():
            gateway.abort()
        stopping.set()

    def orphaned(sentinel: int) -> None:
        loop.remove_reader(sentinel)
        stopping.set()

    for number in _STOPS:
        if signal.getsignal(number) is not signal.SIG_IGN or number == signal.SIGTERM:
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(stop))
    if sys.platform != "win32":
        loop.add_signal_handler(signal.SIGHUP, _reload, gateway, current_settings)
    if parent := multiprocessing.parent_process():
        loop.add_reader(parent.sentinel, orphaned, parent.sentinel)
    gateway.listener = listener
    async with gateway:
        tuning.settle_memory()
        if announce:
            print(banner(gateway), flush=True)
        await stopping.wait()
        if open_requests := gateway.open_requests:
            log.info("stopping once %d open requests have finished; signal again to stop at once", open_requests)


def _reload(gateway: Gateway, current_settings: CurrentSettings) -> None:
    try:
        gateway.reload(current_settings())
    except InputError as error:
        log.error("the config was not reloaded, and the old one still holds: %s", error)


class _Supervisor:
    """Keeps the workers running on one listening socket, and passes signals on to them."""

    def __init__(self, gateway: Gateway, listener: socket.socket, current_settings: CurrentSettings) -> None:
        self._gateway = gateway
        self._listener = listener
        self._current_settings = current_settings
        self._workers: list[BaseProcess] = []
        self._stopping = False

    def run(self) -> None:
        for number in (*_STOPS, signal.SIGHUP):
            signal.signal(number, self._pass_on)
        for index in range(self._gateway.settings.workers):
            self._start(announce=index == 0)
        while self._workers:
            multiprocessing.connection.wait([worker.sentinel for worker in self._workers])
            for worker in [worker for worker in self._workers if not worker.is_alive()]:
                self._workers.remove(worker)
                if not self._stopping:
                    log.error("a worker ended with status %s, and is being replaced", worker.exitcode)
                    time.sleep(_SECONDS_BETWEEN_RESTARTS)
                if not self._stopping:
                    self._start(announce=False)

    def _start(self, *, announce: bool) -> None:
        worker = multiprocessing.get_context("fork").Process(target=self._work, args=(announce,))
        worker.start()
        self._workers.append(worker)

    def _work(self, announce: bool) -> None:
        self._workers = []
        # Ctrl-C reaches the whole process group, and the supervisor passes it on as well.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            run(_serve(self._gateway, self._listener, self._current_settings, announce))
        except InputError as error:
            log.error("%s", error)
            sys.exit(_BAD_INPUT)

    def _pass_on(self, number: int, _frame: object) -> None:
        if number == signal.SIGHUP:
            _reload(self._gateway, self._current_settings)  # For the workers that it starts later.
        else:
            self._stopping, number = True, signal.SIGTERM
            self._listener.close()
        for worker in self._workers:
            if worker.pid and worker.is_alive():
                os.kill(worker.pid, number)
