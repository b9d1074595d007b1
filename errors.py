"""How a program ends badly. A user's mistake ends in one message and status 2; only a bug shows a traceback."""

import sys
import traceback


class UserError(Exception):
    """Its message names the setting or file, the offending value, and a way out."""


class RankLost(Exception):
    """Another process of the run is gone."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def exit_status(error: BaseException) -> int:
    return 2 if isinstance(error, UserError) else 130 if isinstance(error, KeyboardInterrupt) else 1


def explain(error: BaseException, heading: str = "") -> int:
    """Tell the user, and return the exit status."""
    if isinstance(error, UserError | RankLost):
        print(f"error: {error}", file=sys.stderr, flush=True)
    elif not isinstance(error, KeyboardInterrupt):
        print(heading + "".join(traceback.format_exception(error)), file=sys.stderr, flush=True)
    return exit_status(error)
