"""Train GPT, Llama or Evo2.

    python train.py                                       a tiny model on Python's standard library
    python train.py --devices 4 --tensor-parallel-size 2  the same result from four ranks
    torchrun --nproc-per-node 8 train.py --config configs/evo2-7b.yaml --data-path genomes.fa.gz

Every rank runs this file, and every layout runs the same loop.
"""

import math
import sys
from collections.abc import Mapping
from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from data.corpus import Samples, open_corpus
from data.tokenizer import Tokenizer, load_tokenizer
from errors import UserError, require
from parallel.grid import Grid
from parallel.pipeline import Pipeline
from precision.adamw import AdamW, learning_rate
from run.build import build, show_sample
from run.feed import feed
from run.launch import exit_with, find_place, join, start_ranks
from run.log import Log
from run.parse import load, read_flags
from run.resolve import resolve
from run.settings import Settings


def train(s: Settings, grid: Grid, tokenizer: Tokenizer) -> None:
    corpus = open_corpus(
        s,
        tokenizer,
        seq_length=s.seq_length,
        vocab_size=s.vocabulary,
        seed=s.seed,
        hyena=s.has_hyena,
        train_samples=[s.max_steps * s.batch],
        validation_samples=(s.max_steps // s.validation_interval + 1) * s.limit_val_batches * s.batch,
    )
    store, pipeline = build(s, grid)  # this rank's parameters, and what runs its layers
    optimizer = AdamW(store.trainable, s)
    log = Log(s, grid, corpus.summary)

    with closing(feed(corpus.train, range(s.max_steps), s, grid, training=True)) as steps:
        for step, (batches, count) in enumerate(steps, start=1):
            # Forward and backward. Each layer's gradients leave for the other ranks as soon as they are complete.
            store.zero_grads()
            loss = pipeline.run(batches, scale=reciprocal(count))
            store.finish_grads()

            # Clip and update. Each rank updates its shard; the next forward pass gathers the new weights.
            grad_norm = store.grad_norm()
            lr = learning_rate(step - 1, s.max_steps, s)
            optimizer.step(lr, grad_norm)

            # Only here does the host wait for the device.
            metrics = {"loss": mean(loss, count, grid), "grad_norm": grad_norm.item(), "lr": lr}
            require(
                math.isfinite(metrics["grad_norm"]),
                f"the gradient of step {step} is not finite (loss {metrics['loss']:.4g}); try a lower --lr than {s.lr}",
            )
            if corpus.validation and (step % s.validation_interval == 0 or step == s.max_steps):
                with log.off_the_clock():
                    metrics["val_loss"] = validate(s, grid, pipeline, corpus.validation)
            log.step(step, metrics)

    if corpus.builtin:
        show_sample(s, store, tokenizer)


def validate(s: Settings, grid: Grid, pipeline: Pipeline, samples: Samples) -> float:
    """The loss on the validation split's first batches, the same ones each time."""
    with closing(feed(samples, range(s.limit_val_batches), s, grid, training=False)) as steps:
        losses, counts = zip(*((pipeline.run(batches), count) for batches, count in steps))
    return mean(torch.stack(losses).sum(), torch.stack(counts).sum(), grid)


def mean(loss: Tensor, count: Tensor, grid: Grid) -> float:
    """Sum the ranks' losses, of which TP ranks hold the same, and divide once."""
    return (grid.world.all_reduce(loss).wait() / grid.tp.size * reciprocal(count)).item()


def reciprocal(count: Tensor) -> Tensor:
    """A batch in which no token counts has loss 0 and no gradient."""
    return count.reciprocal().where(count > 0, 0)


def main(settings: Settings | Mapping[str, Any]) -> None:
    """Run to the end; for instance, `main({"config": "configs/gpt-124m.yaml", "lr": 3e-4})`."""
    s = load(vars(settings) if isinstance(settings, Settings) else settings)
    s.check_data()
    tokenizer = load_tokenizer(s)
    s.vocab_size = s.vocab_size or tokenizer.vocab_size
    place = find_place(s)
    s = resolve(s, place.world_size, place.ranks_per_node)
    if place.world_size > 1 and place.rendezvous is None:
        start_ranks(s, place.world_size)
        return
    with join(s, place) as grid:
        train(s, grid, tokenizer)


def command_line(arguments: list[str]) -> None:
    try:
        main(read_flags(arguments))
    except (UserError, KeyboardInterrupt) as error:
        exit_with(error)


if __name__ == "__main__":
    command_line(sys.argv[1:])
