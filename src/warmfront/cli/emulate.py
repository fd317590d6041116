"""`warmfront emulate`."""

import os
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from warmfront.cli.options import Config
from warmfront.errors import InputError

if TYPE_CHECKING:
    from warmfront.emulator import Emulator

_GREETING = """\
An emulated provider is at {url}. It has no model, and takes any key.

{exports}

  Skip ten minutes   curl {url}/emulator/clock -d '{{"advance": 600}}'
  See the bill       curl {url}/emulator/bill
"""


def emulate(
    port: Annotated[int, typer.Option(min=0, max=65535, help="On loopback. 0 picks a free one.")] = 8485,
    delay: Annotated[
        float,
        typer.Option(min=0, max=60, metavar="SECONDS", help="Before a reply, per thousand tokens that are not read."),
    ] = 0.05,
    workspace: Annotated[
        list[str] | None, typer.Option(metavar="KEY,KEY", help="Keys that share a cache. Repeat it for more groups.")
    ] = None,
    config: Config = None,
) -> None:
    """Run a local provider that caches and bills by the real rules."""
    import asyncio

    from warmfront.config import load_settings
    from warmfront.emulator import Emulator

    workspaces = {f"workspace {n}": keys.replace(",", " ").split() for n, keys in enumerate(workspace or ())}
    settings = load_settings(config)
    emulator = Emulator(
        delay=delay, workspaces=workspaces, aliases=settings.aliases, catalog=settings.catalog(), keep=False, port=port
    )
    try:
        with suppress(KeyboardInterrupt):
            asyncio.run(_serve(emulator))
    except OSError as error:
        raise InputError(f"cannot listen on port {port}: {os.strerror(error.errno or 0)}") from None


async def _serve(emulator: "Emulator") -> None:
    import asyncio

    async with emulator:
        exports = "\n".join(f"  export {name}={url}" for name, url in emulator.environment.items())
        print(_GREETING.format(url=emulator.url, exports=exports), flush=True)
        await asyncio.Event().wait()
