"""A rank's micro-batches, step by step, read ahead by threads.

Step t is samples t*G .. t*G + G-1 whatever the layout; the data-parallel ranks take micro-batches of them in turn.
The loader has no state but that number, so a resume needs only to say where to start.
Cost: a copy out of the page cache and a few NumPy calls per micro-batch, which release the interpreter lock.
"""

from collections import deque
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch

from data import dna
from data.corpus import LossRule, Samples


@dataclass
class Batch:
    tokens: torch.Tensor  # [B, L] int64
    labels: torch.Tensor  # [B, L] int64
    weights: torch.Tensor  # [B, L] float32
    count: float  # a step's loss is sum(weights * cross-entropy) / sum(count), both over the global batch
    positions: torch.Tensor | None = None  # [B, L] int64, when they restart in each document
    documents: list[list[int]] | None = None  # where each row's documents start, when attention stays inside them


def make_batch(windows: np.ndarray, rule: LossRule, pin_memory: bool = False) -> Batch:  # windows: [B, L+1]
    def tensor(array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array.copy()).pin_memory() if pin_memory else torch.from_numpy(array.copy())

    if rule.dna:
        weights = np.stack([dna.label_weights(window[1:]) for window in windows])
        windows = dna.model_ids(windows)
    else:
        weights = np.ones(windows[:, 1:].shape, np.float32)
    tokens, labels = windows[:, :-1], windows[:, 1:]  # [B, L]
    if rule.mask_eod_inputs:
        weights[tokens == rule.eod] = 0
    if rule.mask_eod_labels:
        weights[labels == rule.eod] = 0
    count = weights.sum(dtype=np.float64) if rule.renormalize else np.count_nonzero(weights)
    batch = Batch(tensor(tokens), tensor(labels), tensor(weights), float(count))

    if rule.reset_positions or rule.reset_attention:
        is_first = np.ones(tokens.shape, bool)  # [B, L]: a document starts here
        is_first[:, 1:] = tokens[:, :-1] == rule.eod
        if rule.reset_positions:
            places = np.arange(tokens.shape[1], dtype=np.int64)
            batch.positions = tensor(places - np.maximum.accumulate(places * is_first, axis=1))
        if rule.reset_attention:
            batch.documents = [np.flatnonzero(row).tolist() for row in is_first]
    return batch


def batches(
    samples: Samples,
    *,
    first_sample: int,
    steps: int,
    global_batch_size: int,
    micro_batch_size: int,
    dp_rank: int,
    dp_size: int,
    pin_memory: bool,
) -> Generator[list[Batch], None, None]:
    """Yield this rank's micro-batches for each step. Closing the generator stops its threads."""
    device = torch.cuda.current_device() if pin_memory else None

    def read_step(step: int) -> list[Batch]:
        if device is not None:
            torch.cuda.set_device(device)  # a new thread starts on GPU 0, and pinning would claim memory there
        first = first_sample + step * global_batch_size
        indices = np.arange(first, first + global_batch_size).reshape(-1, dp_size, micro_batch_size)[:, dp_rank]
        windows = (np.stack([samples[index] for index in rows]) for rows in indices.tolist())
        return [make_batch(rows, samples.rule, pin_memory) for rows in windows]

    if samples.workers == 0:
        yield from map(read_step, range(steps))
        return
    threads = ThreadPoolExecutor(samples.workers, "loader")
    ahead: deque[Future[list[Batch]]] = deque()
    try:
        for step in range(steps):
            ahead.append(threads.submit(read_step, step))
            if len(ahead) > samples.workers:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        threads.shutdown(cancel_futures=True)
