"""The `tilewright` command: its arguments, and how failures are reported."""

import argparse
import os
import sys
import traceback
from collections.abc import Sequence

import tilewright
from tilewright.errors import Error
from tilewright.targets import TARGETS

STAGES = ("tile", "scheduled", "buffered", "target", "llvm", "asm", "binary")


def main(argv: Sequence[str] | None = None) -> int:
    """Exits with 0, with 1 for an error or a mismatch, or with 2 for bad usage."""
    request = _parser().parse_args(argv)
    try:
        from tilewright.cli import commands

        {"run": commands.run, "compile": commands.compile_}[request.command](request)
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
    parser = argparse.ArgumentParser(
        prog="tilewright", description="Compile and run tile programs."
    )
    parser.add_argument("--version", action="version", version=tilewright.__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    run = _command(commands, "run", "Compile a kernel, run it and summarise what it writes.")
    run.add_argument(
        "--simulate",
        action="store_true",
        help="run the target's code (sm_90a by default) on the host, with race checks",
    )
    run.add_argument(
        "--check", action="store_true", help="compare with the interpreter; exit 1 on a mismatch"
    )
    _add_pairs(run, "--output", "NAME=FILE.npy", "save an array after the run")

    compile_ = _command(commands, "compile", "Compile a kernel, or show one stage of compiling it.")
    compile_.add_argument("--emit", choices=STAGES, default="binary", help="the stage to stop at")
    compile_.add_argument("-o", dest="out", help="where to write the artifact, or the stage's text")
    return parser


def _command(
    commands: argparse._SubParsersAction, name: str, summary: str
) -> argparse.ArgumentParser:
    command = commands.add_parser(name, help=summary, description=summary)
    command.add_argument("file", metavar="FILE", help="a .py or .mlir file")
    command.add_argument(
        "--target", choices=TARGETS, help="by default the GPU that is present, else cpu"
    )
    command.add_argument("--kernel", metavar="NAME", help="which kernel, if the file has several")
    _add_pairs(command, "--input", "NAME=VALUE", "an argument: FILE.npy, a number, true or false")
    _add_pairs(command, "--zeros", "NAME=SHAPE", "an array of zeros, such as 4x8 or 4x8xf32")
    _add_pairs(command, "--option", "NAME=VALUE", "an option of the GPU passes, such as stages=3")
    return command


def _add_pairs(command: argparse.ArgumentParser, flag: str, form: str, summary: str) -> None:
    def pair(text: str) -> tuple[str, str]:
        name, _, value = text.partition("=")
        if not name or not value:
            raise argparse.ArgumentTypeError(f"expected {form}, not '{text}'")
        return name, value

    command.add_argument(flag, type=pair, action="append", default=[], metavar=form, help=summary)


if __name__ == "__main__":
    sys.exit(main())
