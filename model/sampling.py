"""Sampling text from a small model, by running it again on the latest tokens for each new one."""

import torch
from torch import Tensor

from model.batch import MicroBatch
from model.decoder import Decoder


@torch.no_grad()
def sample(model: Decoder, prompt: list[int], count: int, context: int, choices: int, temperature: float) -> list[int]:
    """Continue `prompt` by `count` tokens, drawn from the ids below `choices`. The model is fp32, on the CPU."""
    tokens, generator = list(prompt), torch.Generator().manual_seed(0)
    for _ in range(count):
        logits = logits_of(model, torch.tensor([tokens[-context:]]))[0, -1, :choices]
        tokens.append(int(torch.multinomial((logits / temperature).softmax(0), 1, generator=generator)))
    return tokens


def logits_of(model: Decoder, tokens: Tensor) -> Tensor:  # [B, L] -> [B, L, V]
    batch = MicroBatch(tokens, tokens, tokens, None, None, offset=0, stream=((0, 0), torch.float32))
    return model(batch).unflatten(0, tokens.shape)
