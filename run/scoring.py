"""Log-likelihoods and embeddings of many records, in their order, whatever their lengths.

Records of similar length share a batch, padded on the right, where a causal model cannot see it. A long record goes
through in pieces, with the cache carried along. Memory: one piece's activations, and one record's keys and values.
"""

import math
from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from model.decoder import Decoder
from model.sampling import log_likelihoods

TOKENS_AT_ONCE = {"cuda": 2**15, "cpu": 2**12}
BATCHES_SORTED_AT_ONCE = 16
LENGTH_MULTIPLE = 64  # fewer distinct shapes, and aligned ones


def score(
    model: Decoder, records: Iterable[Tensor], layer: int | None = None, longest: float = math.inf
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each record of n tokens: log p of all but the first, [n-1], and the layer's output, [n, d] or empty."""
    assert model.head
    device = model.head.weight.device
    budget = TOKENS_AT_ONCE[device.type]

    def padded(length: int) -> int:
        return int(min(longest, math.ceil(max(1, length) / LENGTH_MULTIPLE) * LENGTH_MULTIPLE))

    for group in _groups(records, BATCHES_SORTED_AT_ONCE * budget):
        waiting, results = sorted(range(len(group)), key=lambda i: -len(group[i])), {}
        while waiting:
            length = padded(len(group[waiting[0]]))
            count = max(1, budget // length)
            rows, waiting = waiting[:count], waiting[count:]
            tokens = torch.stack([F.pad(group[i], (0, length - len(group[i]))) for i in rows])
            for i, scores, output in zip(rows, *log_likelihoods(model, tokens.to(device), budget, layer)):
                results[i] = scores[: max(0, len(group[i]) - 1)].clone(), output[: len(group[i])].clone()
        yield from (results[i] for i in range(len(group)))


def _groups(records: Iterable[Tensor], tokens: int) -> Iterator[list[Tensor]]:
    group, size = [], 0
    for record in records:
        group.append(record)
        size += len(record) + LENGTH_MULTIPLE
        if size >= tokens:
            yield group
            group, size = [], 0
    yield group
