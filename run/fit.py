"""Whether the weights of a checkpoint from elsewhere fit the model that the settings describe."""

import json
from dataclasses import replace

import torch

from ckpt.foreign.arc import unscaled_frequencies
from ckpt.foreign.source import Source
from errors import UserError, first_few
from run.build import whole_shapes
from run.settings import Settings

LISTED = 5  # mismatches in a message


def check_fit(source: Source, s: Settings, tokenizer: str) -> tuple[set[str], list[str]]:
    """The weights that can be used, and the mismatches that the settings put up with."""
    ours = whole_shapes(replace(s, lora_dim=None))  # adapters start fresh
    theirs = {name: x.shape for name, x in source.weights.items()}
    usable = {name for name in ours if theirs.get(name) == ours[name]}
    needed = [
        f"{name} is {list(theirs[name])} there, not {list(shape)}" if name in theirs else f"{name} is not there"
        for name, shape in ours.items()
        if name not in usable
    ]
    if source.tokenizer and json.loads(source.tokenizer).get("definition") != json.loads(tokenizer).get("definition"):
        needed.append("the tokenizer differs")
    for name, stored in list(source.frequencies.items())[:1]:
        rates, want = stored.load().float(), unscaled_frequencies(s)
        if rates.shape != want.shape or not torch.allclose(rates, want, rtol=0.02, atol=1e-7):  # it may be bf16
            base = rates[1:2].sum() ** -len(rates)
            needed.append(f"{name} is for heads of width {2 * len(rates)} and a --rotary-base near {base:.2g}")
    spare = [f"{name} has no place in the model" for name in theirs if name not in ours]

    refused = {"raise_all": needed + spare, "raise_unexpected": needed, "log_all": []}[s.dist_ckpt_load_strictness]
    if refused:
        aim, strictness = ("train from what fits", "log_all") if needed else ("leave these out", "raise_unexpected")
        raise UserError(
            f"{source.path} does not fit the model: {first_few(refused, LISTED)}. Check the model's settings; or, "
            f"to {aim}, add --dist-ckpt-load-strictness {strictness}"
        )
    if source.settings.get("fp8_hyena_projection") and (s.fp8 or not s.fp8_hyena_projection):
        spare.append("these weights need --fp8-hyena-projection, and may predict poorly in another precision")
    return usable, needed + spare
