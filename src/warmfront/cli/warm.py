"""`warmfront warm`."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from warmfront.cli.options import Config, Json
from warmfront.errors import InputError

if TYPE_CHECKING:
    from warmfront.cache.call import Call
    from warmfront.cache.catalog import Catalog
    from warmfront.runtime.warm import Warming

_COUNTS = ("plain", "written", "read", "output")


def warm(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A request body, in JSON. - is standard input.")],
    url: Annotated[
        str | None, typer.Option("--url", metavar="URL", help="An SDK's base URL. By default, the one it would use.")
    ] = None,
    key_env: Annotated[
        str | None, typer.Option(metavar="NAME", help="The variable that holds the key. By default, the SDK's own.")
    ] = None,
    provider: Annotated[
        str | None, typer.Option(metavar="NAME", help="Whose API it is, if the model does not say.")
    ] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="The model, in place of the body's.")] = None,
    cache_object: Annotated[
        int | None, typer.Option(metavar="SECONDS", min=1, help="Make a Gemini cache object that lives this long.")
    ] = None,
    as_json: Json = False,
    config: Config = None,
) -> None:
    """Send a request twice, and say whether the second was read from the cache.

    Exits with status 1 if it was not. The provider bills both calls.
    """
    import msgspec

    from warmfront.analysis.lint.rendering import Reader
    from warmfront.checking.sources import read_file
    from warmfront.config import load_settings
    from warmfront.runtime.warm import Warmer
    from warmfront.runtime.warm_target import provider_behind, shown

    settings = load_settings(config)
    catalog = settings.catalog()
    source, *more = read_file(file)
    if more:
        raise InputError(f"{file} holds {1 + len(more):,} requests: give one")
    rendering = Reader(catalog, settings.aliases, time.time(), provider or provider_behind(url), model).read(source)
    warmer = Warmer(rendering, url, key_env)
    warming = warmer.make_cache_object(cache_object) if cache_object else warmer.send_twice()
    result = {"url": shown(warmer.target.url), "model": rendering.call.model}
    result |= _result(warming, rendering.call, catalog, cache_object or 0)
    if as_json:
        print(msgspec.json.format(msgspec.json.encode(result)).decode())
    else:
        _show(result)
    raise typer.Exit(int(warming.problem is not None))


def _result(warming: "Warming", asked: "Call", catalog: "Catalog", seconds: int) -> dict[str, Any]:
    calls = [
        {
            "tokens": {name: getattr(call.usage, name) for name in _COUNTS},
            "cost": cost.total if (cost := catalog.cost(call)) else None,
            "seconds": call.seconds,
        }
        for call in warming.calls
    ]
    result = {"read": warming.problem is None, "problem": warming.problem, "caution": warming.caution, "calls": calls}
    if made := warming.cache_object:
        rates = catalog.rates(asked)
        rent = made.tokens * rates.storage * seconds / 3600 if made.tokens and rates and rates.storage else None
        return result | {"cache_object": {"name": made.name, "tokens": made.tokens, "seconds": seconds, "rent": rent}}
    return result


def _show(result: dict[str, Any]) -> None:
    from warmfront.figures import dollars, duration
    from warmfront.report.screen import grid, plain, terminal

    console, made = terminal(), result.get("cache_object")
    console.print(plain(result["model"], "bold") + plain(f" at {result['url']}", "dim"), end="\n\n", soft_wrap=True)
    rows = [[plain(title, "dim") for title in ("", *_COUNTS, "cost", "time", "")]]
    for name, call in zip(("check",) if made else ("first", "second"), result["calls"], strict=False):
        counts = (f"{count:,}" for count in call["tokens"].values())
        rows.append([plain(cell) for cell in (name, *counts, dollars(call["cost"]), duration(call["seconds"]), "")])
    console.print(grid(rows, -6, 9, 9, 9, 7, 10, 8, 0), "")
    if made:
        size = f"{made['tokens'] or 0:,} tokens for {duration(made['seconds'])}, at a rent of {dollars(made['rent'])}"
        console.print(plain(f"Made {made['name']}: {size}."), soft_wrap=True)
    if result["problem"]:
        console.print(plain("Not read. ", "bold red") + plain(result["problem"]))
    else:
        done = "Name it as `cachedContent` in your requests." if made else "The second call was read from the cache."
        console.print(plain("Warm. ", "bold green") + plain(done))
    if result["caution"]:
        console.print(plain(result["caution"], "yellow"))
