"""usage: plait VERB ...    (in a clone: python -m tools VERB ...)

  train      train a model; the same as train.py
  prepare    turn FASTA, text or JSONL files into token files
  convert    bring a checkpoint in from another project's format, or take one out
  score      write the log-likelihoods of sequences or variants, and embeddings
  generate   continue a prompt
  plan       show a run's memory, traffic and pipeline before launching it
  plot       draw the curves of one or more runs

Each verb has its own --help.
"""

import sys
from importlib import import_module

from errors import EXPECTED, end, require

VERBS = {"train": ("train", "command_line")}
VERBS |= {verb: (f"tools.{verb}", "main") for verb in ("prepare", "convert", "score", "generate", "plan", "plot")}


def main() -> None:
    verb, *arguments = sys.argv[1:] or ["--help"]
    if verb in ("-h", "--help"):
        print(__doc__, end="")
        return
    try:
        require(verb in VERBS, f"{verb} is not a verb; choose from {', '.join(VERBS)}")
        module, function = VERBS[verb]
        getattr(import_module(module), function)(arguments)
        sys.stdout.flush()
    except EXPECTED as error:
        end(error)


if __name__ == "__main__":
    main()
