"""The one exception that stands for a user's mistake: it ends in a message and status 2, with no traceback."""


class UserError(Exception):
    """Its message names the setting or file, the offending value, and a way out."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)
