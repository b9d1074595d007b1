"""The command line, made from the settings' dataclasses: a flag per field. run/parse.py gives the values meaning."""

import argparse
import shutil
import typing
from collections.abc import Iterator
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
    """The settings that train.py's command line names, still as text."""
    usage = "%(prog)s [--model-size NAME] [--config FILE] [--SETTING VALUE ...]"
    parser = Parser(None, DESCRIPTION, usage=usage, formatter_class=_Help)
    sections: dict[str, Any] = {"options": parser}
    for title, name, options in _flags():
        if title not in sections:
            sections[title] = parser.add_argument_group(title)
        _add(sections[title], name, options)
    return vars(_parse(parser, argv))


def parse_with_flags(parser: Parser, argv: list[str]) -> tuple[argparse.Namespace, dict[str, Any]]:
    """A tool's own arguments, and the settings among them. The tool's --help does not list those."""
    own = list(parser._option_string_actions)
    theirs = {name: options for _, name, options in _flags() if flag(name) not in own}
    for name, options in theirs.items():
        _add(parser, name, options | {"help": argparse.SUPPRESS})
    arguments = _parse(parser, argv)
    return arguments, {name: vars(arguments).pop(name) for name in theirs if name in arguments}


def _add(section: Any, name: str, options: dict[str, Any]) -> None:
    section.add_argument(*nemo.SHORT.get(name, ()), flag(name), default=argparse.SUPPRESS, **options)


def _parse(parser: Parser, argv: list[str]) -> argparse.Namespace:
    arguments, unknown = parser.parse_known_intermixed_args(argv)
    if unknown:
        known = [name for name in parser._option_string_actions if name.startswith("--")]
        raise UserError(f"{unknown[0]} is not an option{suggestion(unknown[0].split('=')[0], known)}")
    return arguments


def _flags() -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Each flag's section of --help, its setting's name, and what argparse needs to know."""
    yield "options", "model_size", {"metavar": "NAME", "help": "a preset of configs/: " + ", ".join(PRESETS)}
    yield "options", "config", {"metavar": "FILE", "help": "a YAML file of settings, such as `hidden_size: 768`"}
    for title, group in GROUPS.items():
        for name, annotated in typing.get_type_hints(group, include_extras=True).items():
            text, default = get_args(annotated)[1], getattr(Settings, name, None)
            if isinstance(default, bool):
                default = "on" if default else "off"
            if default is not None:
                text += f" (default: {default})"
            yield title, name, {"help": text.replace("%", "%%")} | _argument(HINTS[name])
    for name, reason in nemo.NO_EFFECT.items():
        options: dict[str, Any] = {"choices": nemo.CHOICES[name]} if name in nemo.CHOICES else {"action": "store_true"}
        yield "accepted for NeMo's sake, with no effect", name, options | {"help": reason}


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
