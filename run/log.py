"""What a run tells: a few lines at the start, an aligned line per step, metrics.jsonl and config.yaml.

Every rank keeps a `Log` and the first one writes. The numbers are on the host already, so a line waits for nothing.
"""

import json
import math
import os
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from importlib.util import find_spec
from itertools import count
from pathlib import Path

import torch
import yaml

from ckpt import directory
from errors import UserError, say
from model import flops
from parallel.grid import Grid
from run.build import count_parameters, training_flops
from run.launch import Place
from run.layout import chunk_sizes
from run.metrics import read_metrics
from run.replay import worth_replaying
from run.settings import Settings
from run.trackers import TensorBoard, WeightsAndBiases

CONFIG_HEADING = "# Every setting of this run. Plait writes this file anew at each start.\n"
COLUMNS = {
    "loss": "loss {:7.4f}",
    "grad_norm": "grad {:7.3f}",
    "lr": "lr {:.2e}",
    "loss_scale": "scale {:7.1e}",
    "tokens_per_s": "{:9,.0f} tok/s",
    "tflops_per_gpu": "{:7.2f} TFLOP/s",
    "mfu": "mfu {:5.1%}",
    "peak_gib": "{:5.1f} GiB",
}


class Log:
    def __init__(self, s: Settings, grid: Grid, step: int, data_summary: str, origin: list[str]) -> None:
        self.s, self.grid, self.folder = s, grid, s.folder
        self.flops_per_token = training_flops(s)
        self.gpu = torch.cuda.get_device_name(grid.device) if grid.device.type == "cuda" else None
        self.peak = flops.PEAKS.get(self.gpu or "") if s.precision in ("bf16", "fp16") else None
        if self.peak and s.fp8:
            self.peak *= 2
        if self.gpu:
            torch.cuda.reset_peak_memory_stats(grid.device)
        self.trackers: list[TensorBoard | WeightsAndBiases] = []
        if grid.world.rank == 0:
            logged = step if directory.published(self.folder / "checkpoints") else 0  # else any log is another run's
            self._start_files(logged)
            self._start_trackers(logged)
            self._introduce(data_summary)
            for line in origin:
                self.say(f"from    {line}")
        self.clock, self.clock_step = time.perf_counter(), step
        self.seconds_per_step: list[float] = []

    def __enter__(self) -> "Log":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        for tracker in self.trackers:
            tracker.close(failed=failure is not None)

    def _start_files(self, step: int) -> None:
        """Drop the steps that will be done again. At step 0, set an earlier run's aside."""
        metrics, draft = self.folder / "metrics.jsonl", self.folder / ".draft"
        records = read_metrics(metrics) if metrics.exists() else []
        if records and not step:
            metrics.rename(next(p for n in count(1) if not (p := self.folder / f"metrics.{n}.jsonl").exists()))
        kept = (json.dumps(record) + "\n" for record in records if record["step"] <= step)
        config = self.folder / "config.yaml"
        if config.exists() and not config.read_bytes().startswith(CONFIG_HEADING.encode()):  # the user's own
            config = self.folder / "config.resolved.yaml"
        texts = {metrics: "".join(kept), config: CONFIG_HEADING + yaml.safe_dump(asdict(self.s), sort_keys=False)}
        for path, text in texts.items():
            with _writing(path), draft.open("w") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)

    def _start_trackers(self, step: int) -> None:
        s, size = self.s, self.grid.world.size
        with _writing(self.folder):
            if s.wandb and s.wandb_project:
                nodes = size // Place.of(os.environ).ranks_per_node
                self.trackers.append(WeightsAndBiases(s, step, nodes))
            if s.tensorboard and find_spec("tensorboard"):
                self.trackers.append(TensorBoard(s, step))

    def _introduce(self, data_summary: str) -> None:
        s, grid = self.s, self.grid
        layout = f"{grid.world.size} x {self.gpu or 'CPU'}, {s.precision}{' and FP8' if s.fp8 else ''}"
        if grid.world.size > 1:
            layout += f", TP {grid.tp.size} x CP {grid.cp.size} x DP {grid.dp_size} x PP {grid.pp.size}"
            layout += f", sharding {s.sharding}"
        if worth_replaying(s, grid):
            layout += ", replaying a CUDA graph"
        if grid.pp.size > 1:
            layout += f", {s.pipeline_schedule} over layers {'+'.join(map(str, chunk_sizes(s)))}"
        size = f"{count_parameters(replace(s, freeze=None, lora_dim=None)):,} parameters"
        if s.freeze or s.lora_dim:
            size += f" ({count_parameters(s):,} trained)"
        self.say(f"model   {size}, layers {s.pattern}, width {s.hidden_size}")
        self.say(f"layout  {layout}")
        self.say(f"data    {data_summary}")
        tokens = f"{s.global_batch} x {s.seq_length} = {s.global_batch * s.seq_length:,} tokens"
        self.say(f"step    {tokens}, {s.micro_batch} samples at a time")
        self.say(f"flops   {self.flops_per_token:.3g} per token, with causal attention halved and no recompute")
        self.say(f"output  {self.folder}")

    def say(self, text: str) -> None:
        if self.grid.world.rank == 0:
            say(text)

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
        if self.gpu:  # the update may still be running, and that belongs to the step
            torch.cuda.current_stream().synchronize()
        start = time.perf_counter()
        yield
        self.clock += time.perf_counter() - start

    def step(self, step: int, metrics: dict[str, float]) -> None:
        """`step` updates are done. Rates are those since the last line."""
        s, now = self.s, time.perf_counter()
        if self.grid.world.rank or not (
            s.due(step, s.log_every_n_steps) or "val_loss" in metrics or metrics.get("skipped")
        ):
            return
        seconds = (now - self.clock) / (step - self.clock_step)
        self.seconds_per_step += [seconds] * (step - self.clock_step)
        self.clock, self.clock_step = now, step

        record = {**metrics, **self._rates(seconds)}
        if self.gpu:
            record["peak_gib"] = torch.cuda.max_memory_allocated(self.grid.device) / 2**30
        with _writing(path := self.folder / "metrics.jsonl"), path.open("a") as file:
            finite = {key: x if math.isfinite(x) else None for key, x in record.items()}  # JSON has no NaN
            print(json.dumps({"step": step, **finite}), file=file)
        with _writing(self.folder):
            for tracker in self.trackers:
                tracker.log(step, {key: float(x) for key, x in record.items()})

        left = round((s.max_steps - step) * statistics.median_low(self.seconds_per_step[-20 * s.log_every_n_steps :]))
        columns = [f"step {step:{len(str(s.max_steps))}}/{s.max_steps}"]
        columns += _columns(record)
        columns.append(f"left {left // 3600:2}:{left // 60 % 60:02}:{left % 60:02}")
        columns += [f"val {record['val_loss']:.4f}"] if "val_loss" in record else []
        columns += ["skipped"] if record.get("skipped") else []
        self.say(" | ".join(columns))

    def finish(self) -> None:
        if times := self.seconds_per_step:
            rates = " | ".join(map(str.strip, _columns(self._rates(flops.steady_seconds(times)))))
            self.say(f"steady  {rates}, over steps {self.clock_step - (len(times) - 1) // 2} to {self.clock_step}")

    def _rates(self, seconds_per_step: float) -> dict[str, float]:
        tokens = self.s.global_batch * self.s.seq_length / seconds_per_step
        per_gpu = tokens * self.flops_per_token / self.grid.world.size
        rates = {"tokens_per_s": tokens, "tflops_per_gpu": per_gpu / 1e12}
        return rates | {"mfu": per_gpu / self.peak} if self.peak else rates


def _columns(record: dict[str, float]) -> list[str]:
    return [form.format(record[key]) for key, form in COLUMNS.items() if key in record]


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None
