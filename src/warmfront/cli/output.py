"""How commands hand over their results."""

import sys
from pathlib import Path

from warmfront.errors import InputError
from warmfront.text import printable


def print_json(value: object) -> None:
    """Always in UTF-8, whatever the terminal's encoding."""
    import msgspec

    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def write_file(path: Path, data: bytes) -> None:
    try:
        path.write_bytes(data)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    print(f"Wrote {printable(str(path))}", file=sys.stderr)
