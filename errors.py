"""How a program ends badly. A user's mistake ends in one message and status 2; only a bug shows a traceback."""

import argparse
import os
import sys
import traceback
from pathlib import Path
from typing import Any, NoReturn


class UserError(Exception):
    """Its message names the setting or file, the offending value, and a way out."""


EXPECTED = (UserError, KeyboardInterrupt, BrokenPipeError)


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def flag(name: str) -> str:
    """A setting as the user types it."""
    return "--" + name.replace("_", "-")


def user_path(text: str | Path) -> Path:
    """With `~` expanded, as a shell would. Unlike pathlib, os.path raises nothing for a user who does not exist."""
    return Path(os.path.expanduser(text))


def first_few(items: list[str], count: int) -> str:
    rest = [f"and {len(items) - count} more"] if len(items) > count else []
    return "; ".join(items[:count] + rest)


def describe(error: BaseException, heading: str = "") -> tuple[int, str]:
    """The exit status, and what to tell the user."""
    if isinstance(error, UserError):
        return 2, f"error: {error}\n"
    if isinstance(error, KeyboardInterrupt):
        return 130, ""
    if isinstance(error, BrokenPipeError):  # whoever read our output, such as `head`, has had enough
        return 141, ""
    return 1, heading + "".join(traceback.format_exception(error))


def discard_output() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def say(text: str) -> None:
    """Print, if anyone still reads: a signal to a whole job ends its `tee` too, and a run has yet to save."""
    try:
        print(text, flush=True)
    except BrokenPipeError:
        discard_output()


def end(error: BaseException) -> NoReturn:
    status, text = describe(error)
    print(text, end="", file=sys.stderr)
    if isinstance(error, BrokenPipeError):
        discard_output()  # or Python's last flush would complain
    sys.exit(status)


class Parser(argparse.ArgumentParser):
    """A command line whose mistakes are `UserError`s like any other, and whose description is shown as written."""

    def __init__(self, prog: str | None, description: str | None, **options: Any) -> None:
        options.setdefault("formatter_class", argparse.RawDescriptionHelpFormatter)
        super().__init__(prog, description=description, allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see {self.prog} --help")
