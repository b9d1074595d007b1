"""From the loader's samples to micro-batches on this rank's device, cut to its piece of each sequence."""

import math
from collections.abc import Generator
from contextlib import closing

import torch
import torch.nn.functional as F
from torch import Tensor

from data import loader
from data.corpus import Corpus, Samples, open_corpus
from data.tokenizer import Tokenizer
from model.batch import MicroBatch
from parallel.grid import Grid
from precision.policy import Policy
from run.settings import Settings
from run.state import Progress

# A GPU's matmuls and kernels are several times slower at odd lengths. Padding comes last and weighs 0 in the loss.
PADDED_ON = {"cuda"}


def open_data(s: Settings, tokenizer: Tokenizer, progress: Progress) -> Corpus:
    return open_corpus(
        s,
        tokenizer,
        seq_length=s.seq_length,
        vocab_size=s.vocabulary,
        seed=s.seed,
        hyena=s.has_hyena,
        train_samples=progress.segments,
        validation_samples=progress.validation_samples if s.limit_val_batches else 0,
    )


def feed(
    samples: Samples, first_sample: int, steps: range, s: Settings, grid: Grid, training: bool
) -> Generator[tuple[list[MicroBatch], Tensor], None, None]:
    """For each step: this rank's micro-batches, and the whole global batch's count, by which its loss is divided."""
    multiple = math.lcm(16, grid.tp.size) if grid.device.type in PADDED_ON else 1
    length = math.ceil(s.seq_length / (grid.cp.size * multiple)) * multiple
    offset = grid.cp.rank * length
    tokens = s.micro_batch * length // (grid.tp.size if s.sequence_parallel else 1)

    def piece(x: Tensor) -> Tensor:  # [B, L] -> [B, L/cp]
        x = x[:, offset : offset + length].to(grid.device, non_blocking=True)
        return F.pad(x, (0, length - x.size(1)))

    def micro_batch(b: loader.Batch, step: int, index: int) -> MicroBatch:
        return MicroBatch(
            tokens=piece(b.tokens),
            labels=piece(b.labels),
            loss_weights=piece(b.weights),
            positions=None if b.positions is None else piece(b.positions),
            documents=b.documents,
            offset=offset,
            stream_format=((tokens, s.hidden_size), Policy.of(s).residual),
            dropout_key=(s.seed, step, index * grid.dp_size + grid.dp_rank, grid.cp.rank) if training else None,
        )

    source = loader.batches(
        samples,
        first_sample=first_sample,
        steps=len(steps),
        global_batch_size=s.global_batch,
        micro_batch_size=s.micro_batch,
        dp_rank=grid.dp_rank,
        dp_size=grid.dp_size,
        pin_memory=grid.device.type == "cuda",
    )
    with closing(source):
        for step, batches in zip(steps, source):
            count = torch.full((), sum(b.count for b in batches), dtype=torch.float64, device=grid.device)
            count = grid.world.all_reduce(count).wait() / s.model_parallel_size  # so many ranks read each sample
            yield [micro_batch(b, step, index) for index, b in enumerate(batches)], count
