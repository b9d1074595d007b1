"""Train GPT, Llama or Evo2.

    python train.py                                       a tiny model on Python's standard library
    python train.py --devices 4 --tensor-parallel-size 2  the same result from four ranks
    torchrun --nproc-per-node 8 train.py --config configs/evo2-7b.yaml --data-path genomes.fa.gz

Every rank runs this file, and every layout runs the same loop. To resume, run the same command again.
"""

import math
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from typing import Any

import torch
from torch import Tensor

from data.corpus import Samples
from data.tokenizer import Tokenizer
from errors import EXPECTED, UserError, require
from parallel.grid import Grid
from parallel.pipeline import Pipeline
from precision.adamw import AdamW, learning_rate
from run.build import build, make_scaler
from run.checkpoints import Checkpoints, open_checkpoints
from run.feed import feed, open_data
from run.flags import read_flags
from run.launch import exit_with, find_place, join, start_ranks
from run.log import Log
from run.monitors import Monitors
from run.oom import explain_out_of_memory
from run.parse import configure
from run.resolve import choose_tokenizer, resolve
from run.sample import show_sample
from run.settings import Settings
from run.state import State
from run.stop import Stop

FUTILE_STEPS = 10  # fp16 gives up after so many overflows in a row at its lowest scale; other formats after one


def train(s: Settings, grid: Grid, tokenizer: Tokenizer, checkpoints: Checkpoints, stop: Stop) -> None:
    progress = checkpoints.origin.progress  # the steps and samples done so far
    corpus = open_data(s, tokenizer, progress)
    store, pipeline, fp8 = build(s, grid)  # who holds this rank's parameters, and who runs its layers
    optimizer, scaler = AdamW(store.trainable, s, triton=s.kernels == "triton"), make_scaler(s)
    notes = checkpoints.restore(State(store, optimizer, scaler, fp8), corpus)
    log = Log(s, grid, progress.step, corpus.summary, notes)
    monitors = Monitors(s, store, log, progress.step)

    steps = range(progress.step, s.last_step)
    with log, closing(monitors), closing(feed(corpus.train, progress.samples, steps, s, grid, training=True)) as data:
        for step, (batches, count) in enumerate(data, start=steps.start + 1):
            monitors.before_step(step)

            # Forward and backward. Each layer's gradients leave for the other ranks as soon as they are complete.
            if fp8:
                fp8.start_step()
            store.zero_grads()
            my_loss = pipeline.run(batches, scale=scaler.scale * reciprocal(count))
            store.finish_grads()

            # Now the host waits for the device. The norm is finite only if every rank's gradients are.
            loss, norm = torch.stack([mean(my_loss, count, grid), store.grad_norm() / scaler.scale]).tolist()
            lr, overflow = learning_rate(step - 1, s.max_steps, s), not math.isfinite(norm)
            metrics = {"loss": loss, "grad_norm": norm, "lr": lr}
            if scaler.enabled:
                metrics |= {"loss_scale": scaler.scale, "skipped": overflow}

            # Unscale, clip and update. Each rank updates its shard; the next forward pass gathers the new weights.
            checkpoints.wait_for_copy()
            if not overflow:
                optimizer.step(lr, norm, scaler.scale)
            scaler.update(overflow)
            if fp8:
                fp8.finish_step(grid.world)
            if scaler.futile_steps >= (FUTILE_STEPS if scaler.enabled else 1):
                cause = "--loss-scale" if scaler.fixed and math.isfinite(loss) else f"--lr than {s.lr}"
                raise UserError(f"the gradient of step {step} is not finite (loss {loss:.4g}); try a lower {cause}")

            # Validate, log, save.
            if corpus.validation and s.due(step, s.validation_interval):
                with log.off_the_clock():
                    hurry = partial(stop.urgent, checkpoints.seconds_per_save)
                    metrics |= validate(s, grid, pipeline, corpus.validation, hurry)
            progress.advance(s.global_batch, metrics.get("val_loss"))
            log.step(step, metrics)
            reason = stop.reason(step, checkpoints.seconds_per_save)
            monitors.after_step(step, stopping=bool(reason))
            if reason or s.due(step, s.save_interval or s.validation_interval):
                checkpoints.save(progress)
            if reason and step < s.max_steps:
                log.say(f"stopping after step {step} for {reason}")
                break
        log.finish()

    if progress.step >= s.max_steps:
        way_out = "raise --max-steps, or start anew with a lower --init-loss-scale"
        require(optimizer.updates > 0 or not steps, f"every step overflowed; {way_out}")
        if corpus.builtin:
            show_sample(s, store, tokenizer)


def validate(s: Settings, grid: Grid, pipeline: Pipeline, samples: Samples, hurry: Callable[[], bool]) -> dict:
    """The loss on the validation split's first batches, the same ones each time; nothing if told to hurry."""
    totals = torch.zeros(2, dtype=torch.float64, device=grid.device)
    with closing(feed(samples, 0, range(s.limit_val_batches), s, grid, training=False)) as data:
        for batches, count in data:
            if hurry():
                return {}
            totals += torch.stack([pipeline.run(batches), count])
    return {"val_loss": mean(totals[0], totals[1], grid).item() if totals[1] else math.nan}  # 0 would rank as the best


def mean(loss: Tensor, count: Tensor, grid: Grid) -> Tensor:
    """Sum the ranks' losses, of which TP ranks hold the same, and divide once."""
    return grid.world.all_reduce(loss).wait() / grid.tp.size * reciprocal(count)


def reciprocal(count: Tensor) -> Tensor:
    """A batch in which no token counts has loss 0 and no gradient."""
    return count.reciprocal().where(count > 0, 0)


def main(settings: Settings | Mapping[str, Any]) -> None:
    """Run to the end; for instance, `main({"config": "configs/gpt-124m.yaml", "lr": 3e-4})`."""
    started = time.monotonic()
    s, source = configure(vars(settings) if isinstance(settings, Settings) else settings)
    tokenizer, place = choose_tokenizer(s, source), find_place(s)
    s = resolve(s, place.world_size, place.ranks_per_node, tokenizer.vocab_size)
    if place.world_size > 1 and place.rendezvous is None:
        start_ranks(s, place.world_size)
        return
    with join(s, place) as grid, explain_out_of_memory(s, grid):
        stop = Stop(s, grid, started)
        with stop.listening(), open_checkpoints(s, grid, tokenizer, source) as checkpoints:
            train(s, grid, tokenizer, checkpoints, stop)


def command_line(arguments: list[str]) -> None:
    try:
        main(read_flags(arguments))
    except EXPECTED as error:
        exit_with(error)


if __name__ == "__main__":
    command_line(sys.argv[1:])
