"""Using a model: the likelihood of given tokens, and drawing new ones. Both run the layers that training runs."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from errors import require
from model.batch import MicroBatch
from model.cache import Cache
from model.decoder import Decoder


def advance(model: Decoder, tokens: Tensor, cache: Cache, layer: int | None = None) -> tuple[Tensor, Tensor | None]:
    """Feed the next tokens, [B, n]. Return the residual stream, [B*n, d], at the end and after `layer`."""
    stream_format = (tokens.numel(), model.width), model.residual
    batch = MicroBatch(tokens, tokens, tokens, None, None, cache.length, stream_format, cache=cache)
    stream: Sequence[Tensor] = ()
    chosen = None
    for index, block in enumerate(model.blocks()[:-1], start=-1):  # the embedding and the layers
        stream = block(batch, *stream)
        if index == layer:
            chosen = sum(stream[1:], stream[0])
    cache.length += tokens.size(1)
    return stream[0], chosen


@torch.no_grad()
def log_likelihoods(model: Decoder, tokens: Tensor, piece: int, layer: int | None = None) -> tuple[Tensor, Tensor]:
    """log p of each token after the first, [B, L-1], and a layer's output, [B, L, d] or empty; both on the CPU."""
    assert model.head
    cache, scores, outputs = Cache(tokens.size(1)), [], []
    for inputs, labels in zip(tokens.split(piece, 1), tokens.roll(-1, 1).split(piece, 1)):
        x, chosen = advance(model, inputs, cache, layer)
        scores.append(-model.head.losses(x, labels.flatten()).view_as(labels))
        outputs.append(torch.empty(len(tokens), 0, 0) if chosen is None else chosen.unflatten(0, labels.shape).cpu())
    return torch.cat(scores, 1)[:, :-1].cpu(), torch.cat(outputs, 1)


def choose(logits: Tensor, temperature: float, top_k: int | None, top_p: float, generator: torch.Generator) -> int:
    """Draw from the `top_k` likeliest tokens, and of those from the fewest that make up `top_p` of the probability."""
    require(logits.isfinite().all(), "the model's predictions are not finite; it has diverged, or overflows in fp16")
    if temperature == 0:
        return int(logits.argmax())
    best, ids = logits.double().cpu().sort(descending=True, stable=True)
    chances = (best[:top_k] / temperature).softmax(0)
    chances[chances.cumsum(0) - chances >= top_p] = 0
    return int(ids[torch.multinomial(chances, 1, generator=generator)])


@torch.no_grad()
def generate(
    model: Decoder,
    prompt: list[int],
    *,
    context: int,
    choices: int,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    seed: int = 0,
) -> Iterator[int]:
    """Tokens below `choices`, without end. When `context` positions are full, it starts over from their later half."""
    assert model.head
    generator, tokens = torch.Generator().manual_seed(seed), list(prompt)
    cache, unseen = Cache(context), prompt
    while True:
        if cache.length + len(unseen) > context:
            cache, unseen = Cache(context), tokens[-max(1, context // 2) :]
        x, _ = advance(model, torch.tensor([unseen], device=model.head.weight.device), cache)
        unseen = [choose(model.head.logits(x[-1:])[0, :choices], temperature, top_k, top_p, generator)]
        tokens += unseen
        yield unseen[0]
