"""usage: plait VERB ...    (in a clone: python -m tools VERB ...)

  train      train a model; the same as train.py
  prepare    turn FASTA, text or JSONL files into token files

Each verb has its own --help.
"""

import sys
from importlib import import_module

from errors import UserError, end, require

VERBS = {"train": ("train", "command_line"), "prepare": ("tools.prepare", "main")}


def main() -> None:
    verb, *arguments = sys.argv[1:] or ["--help"]
    if verb in ("-h", "--help"):
        print(__doc__, end="")
        return
    try:
        require(verb in VERBS, f"{verb} is not a verb; choose from {', '.join(VERBS)}")
        module, function = VERBS[verb]
        getattr(import_module(module), function)(arguments)
    except (UserError, KeyboardInterrupt) as error:
        end(error)


if __name__ == "__main__":
    main()
