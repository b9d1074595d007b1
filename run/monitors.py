"""What a run does on request, to be debugged: a parameter table, the replica check, garbage collection, profiles.

With none asked for, a step costs a few comparisons. The replica check copies a rank's weights and master weights
to the host and hashes them there, and sends only the hashes. Under full sharding it gathers the weights once more.
"""

import gc
import hashlib
from collections.abc import Iterable
from contextlib import ExitStack

import torch
from torch import Tensor

from errors import first_few, require
from parallel.data import ParameterStore
from parallel.spec import spec_of
from run.build import whole_shapes
from run.log import Log
from run.settings import Settings

TRACED_STEPS = 3  # if no end is given: a trace is held in memory, and grows by megabytes a step


class Monitors:
    def __init__(self, s: Settings, store: ParameterStore, log: Log, done: int) -> None:
        self.s, self.store, self.log = s, store, log
        self.capture, self.step_range = ExitStack(), ExitStack()
        self.profiled = range(0)
        if s.nsys_profiling and s.accelerator != "cuda":
            log.say("note: --nsys-profiling has no effect without a GPU; try --torch-profiling")
        elif (s.nsys_profiling or s.torch_profiling) and store.grid.world.rank in (s.nsys_ranks or [0]):
            start = max(s.nsys_start_step, done)
            end = s.nsys_end_step or (start + TRACED_STEPS if s.torch_profiling else s.max_steps)
            self.profiled = range(start + 1, end + 1)
        if s.log_parameters_and_shapes:
            log.say(parameter_table(s, store))
        self.gc_was_on = gc.isenabled()
        if s.gc_interval:
            gc.disable()  # a rank that pauses at a time of its own holds up all the others

    def before_step(self, step: int) -> None:
        if step in self.profiled:
            if step == self.profiled.start:
                with self.log.off_the_clock():
                    self._start_capture()
            self.step_range.enter_context(torch.profiler.record_function(f"step {step}"))

    def after_step(self, step: int, stopping: bool) -> None:
        s = self.s
        if s.gc_interval and step % s.gc_interval == 0:
            gc.collect()
        if step in self.profiled:
            with self.log.off_the_clock():
                self.step_range.close()
                if step + 1 not in self.profiled:
                    self.capture.close()
        if s.debug_ddp_parity_freq and (stopping or s.due(step, s.debug_ddp_parity_freq)):
            with self.log.off_the_clock():
                found = differing_copies(s, self.store)
            require(not found, f"copies differ after step {step}, which was not saved: {first_few(found, 10)}")
            self.log.say(f"all copies of every parameter are equal after step {step}")

    def _start_capture(self) -> None:
        if self.s.nsys_profiling:
            self.capture.enter_context(torch.cuda.profiler.profile())
            self.capture.enter_context(torch.autograd.profiler.emit_nvtx())  # a range for each step and operator
            return
        path = self.s.folder / f"trace-step{self.profiled.start}-rank{self.store.grid.world.rank}.json"
        kinds = torch.profiler.ProfilerActivity
        activities = [kinds.CPU, kinds.CUDA] if self.s.accelerator == "cuda" else [kinds.CPU]
        trace = torch.profiler.profile(
            activities=activities, record_shapes=True, on_trace_ready=lambda done: done.export_chrome_trace(str(path))
        )
        self.capture.enter_context(trace)

    def close(self) -> None:
        self.step_range.close()
        self.capture.close()
        if self.gc_was_on:
            gc.enable()


def parameter_table(s: Settings, store: ParameterStore) -> str:
    """Of the whole model, as it lies in memory. All ranks call this."""
    grid, mine = store.grid, {}
    speaks_for_stage = grid.tp.rank == grid.shards.rank == grid.replicas.rank == 0
    for bucket in store.buckets if speaks_for_stage else ():
        for name, p in bucket.parameters.items():
            shapes = ["x".join(map(str, shape)) for shape in (spec_of(p).shape, p.shape)]
            training: list[object] = ["-", "-", "frozen"]
            if bucket.trainable:
                training = [bucket.grads.dtype, bucket.master.dtype, s.wd * bucket.spec.decay]
            mine[name] = [name, *shapes, *(str(x).removeprefix("torch.") for x in (p.dtype, *training))]
    found = {name: row for stage in grid.host.exchange(mine) for name, row in stage.items()}
    rows = [["parameter", "shape", "per TP rank", "dtype", "gradient", "master", "decay"]]
    rows += [found[name] for name in whole_shapes(s)]
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def differing_copies(s: Settings, store: ParameterStore) -> list[str]:
    """The parameters whose copies are not equal bit for bit, and where. All ranks call this, and get the same list."""
    grid, row_of = store.grid, {name: row for row, name in enumerate(whole_shapes(s))}
    places = ("data-parallel ranks", "TP ranks", "pipeline stages")
    column_of = {grid.shards: 0, grid.replicas: 0, grid.tp: 1, grid.ends: 2}
    differs = torch.zeros(len(row_of), len(places), dtype=torch.int32, device=grid.device)
    for bucket in store.buckets:
        bucket.gather_weights().wait()
        weights = _hashes(bucket.parameters.values(), grid.device)
        bucket.release_weights()
        cuts = [max(0, offset - bucket.start) for offset in bucket.offsets.values()]
        masters = _hashes(bucket.master.tensor_split(cuts[1:]), grid.device)
        for group in (grid.shards, grid.replicas, *bucket.spec.copies):
            mine = torch.stack([weights] if group is grid.shards else [weights, masters])  # shards divide the masters
            unequal = group.all_gather(mine).wait().view(-1, *mine.shape) != mine  # [ranks, 1 or 2, parameters]
            differs[[row_of[name] for name in bucket.parameters], column_of[group]] += unequal.flatten(0, 1).any(0)
    names = list(row_of)
    found = grid.world.all_reduce(differs).wait().nonzero().tolist()
    return [f"{names[row]} between {places[column]}" for row, column in found]


def _hashes(tensors: Iterable[Tensor], device: torch.device) -> Tensor:
    copies = (x.detach().flatten().to("cpu", copy=True) for x in tensors)  # memory that NumPy has seen cannot be freed
    digests = (hashlib.sha256(x.view(torch.uint8).numpy().data).digest() for x in copies)
    return torch.tensor([int.from_bytes(digest[:7]) for digest in digests], device=device)
