"""The command line, made from the settings' dataclasses: a flag per field. run/parse.py gives the values meaning."""

import argparse
import shutil
import typing
from typing import Any, Literal, get_args, get_origin

from errors import Parser, UserError, flag
from run import nemo
from run.parse import HINTS, PRESETS, suggestion, unwrap
from run.settings import GROUPS, Settings

DESCRIPTION = """Train GPT, Llama or Evo2. With no arguments: a tiny model on Python's standard library.
Flags beat --config, which beats --model-size, which beats the defaults below. To resume, run the same command again."""


class _Help(argparse.RawDescriptionHelpFormatter):
    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=38, width=min(120, shutil.get_terminal_size((120, 0)).columns))

    def _format_action_invocation(self, action: argparse.Action) -> str:
        if isinstance(action, argparse.BooleanOptionalAction):
            return "--[no-]" + action.option_strings[0][2:]
        return super()._format_action_invocation(action)


def read_flags(argv: list[str]) -> dict[str, Any]:
    """The settings that the command line names, still as text."""
    usage = "%(prog)s [--model-size NAME] [--config FILE] [--SETTING VALUE ...]"
    parser = Parser(None, DESCRIPTION, usage=usage, formatter_class=_Help)
    parser.argument_default = argparse.SUPPRESS
    parser.add_argument("--model-size", metavar="NAME", help="a preset of configs/: " + ", ".join(PRESETS))
    parser.add_argument("--config", metavar="FILE", help="a YAML file of settings, such as `hidden_size: 768`")
    for title, group in GROUPS.items():
        section = parser.add_argument_group(title)
        for name, annotated in typing.get_type_hints(group, include_extras=True).items():
            text, default = get_args(annotated)[1], getattr(Settings, name, None)
            if isinstance(default, bool):
                default = "on" if default else "off"
            if default is not None:
                text += f" (default: {default})"
            spellings = [*nemo.SHORT.get(name, ()), flag(name)]
            section.add_argument(*spellings, help=text.replace("%", "%%"), **_argument(HINTS[name]))
    section = parser.add_argument_group("accepted for NeMo's sake, with no effect")
    for name, reason in nemo.NO_EFFECT.items():
        options: dict[str, Any] = {"choices": nemo.CHOICES[name]} if name in nemo.CHOICES else {"action": "store_true"}
        section.add_argument(flag(name), help=reason, **options)

    flags, unknown = parser.parse_known_args(argv)
    if unknown:
        known = map(flag, ["config", "model_size", *HINTS, *nemo.NO_EFFECT])
        raise UserError(f"{unknown[0]} is not an option{suggestion(unknown[0].split('=')[0], known)}")
    return vars(flags)


def _argument(hint: Any) -> dict[str, Any]:
    """How argparse is to read and show a setting of this type."""
    kind, _ = unwrap(hint)
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if get_origin(kind) is Literal:
        return {"metavar": "|".join(get_args(kind))}
    if get_origin(kind) is list:
        return _argument(get_args(kind)[0]) | {"nargs": "+", "action": "extend"}
    return {"metavar": {int: "N", float: "X"}.get(kind, "TEXT")}
