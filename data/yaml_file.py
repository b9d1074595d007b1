"""Read a YAML file that a user wrote: settings, a blend, a taxonomy.

Every value stays text, for the caller to convert, so `3e-4` can be a number and `no` a name whatever YAML's rules say.
A repeated key is refused, where PyYAML would let it replace the first. So is a third level of lists or mappings: no
file of ours has one, and aliases nested deeper can make a few lines stand for gigabytes.
"""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from errors import UserError, require, user_path

LARGEST_FILE = 2**27  # bytes


def setting_name(key: str) -> str:
    return key.lower().replace("-", "_")


def read_yaml(path: str | Path, spell: Callable[[str], str] = setting_name) -> Any:
    """Lists, dicts and strings, or None for an empty file. `spell` gives each key its one spelling."""

    @functools.cache  # an alias is the same node again
    def convert(node: yaml.Node, levels: int) -> Any:
        if isinstance(node, yaml.ScalarNode):
            return node.value
        require(levels, f"{path}, line {node.start_mark.line + 1}: expected a single value, not a list or mapping")
        if isinstance(node, yaml.SequenceNode):
            return [convert(item, levels - 1) for item in node.value]
        mapping = {}
        for key, value in node.value:
            name = spell(convert(key, 0))
            require(name not in mapping, f"{path}, line {key.start_mark.line + 1}: {name} is set twice; keep one")
            mapping[name] = convert(value, levels - 1)
        return mapping

    try:
        with open(user_path(path), "rb") as file:
            require(os.path.getsize(file.name) <= LARGEST_FILE, f"{path} is over 128 MiB; is it the right YAML file?")
            root = yaml.compose(file, yaml.BaseLoader)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:  # the last two: a bad \U escape
        cause = " ".join(str(error).split())
        raise UserError(f"{path} is not valid YAML: {cause}; use plain spaces to indent and after a colon") from None
    return convert(root, 2) if root else None
