"""What a run tells: a few lines at the start, an aligned line per step, metrics.jsonl and config.yaml.

Every rank keeps a `Log` and the first one writes.
"""

import json
import math
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import IO

import torch
import yaml

from errors import UserError
from model.flops import PEAKS
from parallel.grid import Grid
from run.build import count_parameters
from run.resolve import chunk_sizes, flops_per_token
from run.settings import Settings

RECORD = r'{"step": (\d+), .*}\n'  # a whole line of metrics.jsonl
COLUMNS = {
    "loss": "loss {:7.4f}",
    "grad_norm": "grad {:7.3f}",
    "lr": "lr {:.2e}",
    "loss_scale": "scale {:7.1e}",
    "tokens_per_s": "{:9,.0f} tok/s",
    "mfu": "mfu {:5.1%}",
    "peak_gib": "{:5.1f} GiB",
}


class Log:
    def __init__(self, s: Settings, grid: Grid, step: int, data_summary: str, origin: list[str]) -> None:
        self.s, self.grid, self.folder = s, grid, s.folder
        self.flops_per_token = sum(flops_per_token(s))
        self.gpu = torch.cuda.get_device_name(grid.device) if grid.device.type == "cuda" else None
        self.peak = PEAKS.get(self.gpu or "") if s.precision in ("bf16", "fp16") else None
        if self.peak and s.fp8:
            self.peak *= 2
        if self.gpu:
            torch.cuda.reset_peak_memory_stats(grid.device)
        if grid.world.rank == 0:
            self._start_files(step)
            self._introduce(data_summary)
            for line in origin:
                self.say(f"from    {line}")
        self.clock, self.clock_step = time.perf_counter(), step
        self.seconds_per_step: list[float] = []

    def _start_files(self, step: int) -> None:
        """Drop the steps that will be done again. A run that starts afresh sets an earlier one's aside."""
        metrics, draft = self.folder / "metrics.jsonl", self.folder / ".draft"
        lines = metrics.read_text().splitlines(keepends=True) if metrics.exists() else []
        if lines and not step:
            metrics.rename(next(p for n in count(1) if not (p := self.folder / f"metrics.{n}.jsonl").exists()))
        kept = (line for line in lines if (match := re.fullmatch(RECORD, line)) and int(match[1]) <= step)
        texts = {metrics: "".join(kept), self.folder / "config.yaml": yaml.safe_dump(asdict(self.s), sort_keys=False)}
        for path, text in texts.items():
            with _writing(draft, "w") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)

    def _introduce(self, data_summary: str) -> None:
        s, grid = self.s, self.grid
        layout = f"{grid.world.size} x {self.gpu or 'CPU'}, {s.precision}" + " and FP8" * s.fp8
        if grid.world.size > 1:
            layout += f", TP {grid.tp.size} x CP {grid.cp.size} x DP {grid.dp_size} x PP {grid.pp.size}"
            layout += f", sharding {s.sharding}"
        if grid.pp.size > 1:
            layout += f", {s.pipeline_schedule} over layers {'+'.join(map(str, chunk_sizes(s)))}"
        self.say(f"model   {count_parameters(s):,} parameters, layers {s.pattern}, width {s.hidden_size}")
        self.say(f"layout  {layout}")
        self.say(f"data    {data_summary}")
        self.say(
            f"step    {s.batch} x {s.seq_length} = {s.batch * s.seq_length:,} tokens, {s.micro_batch} samples at a time"
        )
        self.say(f"output  {self.folder}")

    def say(self, text: str) -> None:
        if self.grid.world.rank == 0:
            print(text, flush=True)

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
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
        self.clock, self.clock_step = now, step
        self.seconds_per_step = [*self.seconds_per_step[-19:], seconds]

        rate = s.batch * s.seq_length / seconds
        flops = rate * self.flops_per_token / self.grid.world.size
        record = {"step": step, **metrics, "tokens_per_s": rate, "tflops_per_gpu": flops / 1e12}
        if self.peak:
            record["mfu"] = flops / self.peak
        if self.gpu:
            record["peak_gib"] = torch.cuda.max_memory_allocated(self.grid.device) / 2**30
        with _writing(self.folder / "metrics.jsonl", "a") as file:  # JSON has no NaN or infinity
            print(json.dumps({key: x if math.isfinite(x) else None for key, x in record.items()}), file=file)

        left = round((s.max_steps - step) * sorted(self.seconds_per_step)[(len(self.seconds_per_step) - 1) // 2])
        columns = [f"step {step:{len(str(s.max_steps))}}/{s.max_steps}"]
        columns += [form.format(record[key]) for key, form in COLUMNS.items() if key in record]
        columns.append(f"left {left // 3600:2}:{left // 60 % 60:02}:{left % 60:02}")
        columns += [f"val {record['val_loss']:.4f}"] if "val_loss" in record else []
        columns += ["skipped"] if record.get("skipped") else []
        self.say(" | ".join(columns))


@contextmanager
def _writing(path: Path, mode: str) -> Iterator[IO[str]]:
    try:
        with path.open(mode) as file:
            yield file
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None
