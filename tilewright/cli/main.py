"""The `tilewright` command: its arguments, and how failures are reported."""

import argparse
import importlib
import os
import pkgutil
import sys
import traceback
from collections.abc import Sequence

import tilewright
from tilewright.errors import Error


def main(argv: Sequence[str] | None = None) -> int:
    """Exits with 0, with 1 for an error or a mismatch, or with 2 for bad usage."""
    try:
        request = _parser().parse_args(argv)
        request.main(request)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 130
    except (Error, OSError) as error:
        return _fail(str(error))
    except MemoryError as error:
        return _fail(f"out of memory. {error}")
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return _fail(f"internal error at {frame.filename}:{frame.lineno}: {error!r}")
    return 0


def _fail(message: str) -> int:
    print(f"error: {message}", file=sys.stderr)
    return 1


def _parser() -> argparse.ArgumentParser:
    from tilewright.cli import commands, requests  # here, so that Ctrl-C is caught while they load

    parser = argparse.ArgumentParser(
        prog="tilewright", description="Compile and run tile programs."
    )
    parser.add_argument("--version", action="version", version=tilewright.__version__)
    subparsers = parser.add_subparsers(dest="command", required=True)
    for found in pkgutil.iter_modules(commands.__path__):
        command = importlib.import_module(f"{commands.__name__}.{found.name}")
        own = subparsers.add_parser(found.name, help=command.__doc__, description=command.__doc__)
        requests.add_arguments(own)
        command.add_arguments(own)
        own.set_defaults(main=command.main)
    return parser


if __name__ == "__main__":
    sys.exit(main())
