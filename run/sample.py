"""A run on the built-in data ends by showing what it has learned."""

import math
from dataclasses import replace
from itertools import islice

from data.tokenizer import Tokenizer
from model.sampling import generate
from parallel.data import ParameterStore
from parallel.grid import Grid
from run.build import hold, make_model, whole_shapes
from run.settings import Settings

PROMPTS = ("    def ", "        if ", "    raise ", "    return ")
LARGEST_SAMPLED_MODEL = 20e6  # parameters: the closing sample is drawn on one CPU


def show_sample(s: Settings, store: ParameterStore, tokenizer: Tokenizer) -> None:
    """All ranks call this; the first gathers the weights and samples alone."""
    shapes = whole_shapes(s)
    if sum(map(math.prod, shapes.values())) > LARGEST_SAMPLED_MODEL:
        return
    weights = store.whole(lambda bucket: bucket.master, shapes)
    if store.grid.world.rank == 0:
        s = replace(s, precision="fp32", freeze=["*"])
        model = make_model(s, Grid())
        hold(model, s, Grid()).fill(lambda name, _: weights[name])
        print("\nA sample of what it has learned:\n")
        choices = min(s.vocabulary, tokenizer.vocab_size)
        for prompt in map(tokenizer.encode, PROMPTS):
            tokens = islice(generate(model, prompt, context=s.seq_length, choices=choices, temperature=0.5), 54)
            text = "".join(c for c in tokenizer.decode([*prompt, *tokens]) if c.isprintable() or c == "\n")
            print(text.rstrip(), flush=True)
