"""How processes become ranks: under torchrun, under srun, or started here for `python train.py --devices N`."""

import atexit
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass
from datetime import timedelta
from pathlib import Path
from typing import NoReturn

import torch
import torch.distributed as dist
import yaml

from errors import UserError, end, require
from parallel.grid import Grid, make_grid
from run.nccl import nccl_options
from run.settings import Settings
from run.stop import on_signal
from run.watchdog import fail_together, follow_launcher

TRAIN_PY = Path(__file__).resolve().parent.parent / "train.py"
PARENT = os.getppid()  # noted early: an orphan gets another
GRACE_SECONDS = 30  # between SIGTERM and SIGKILL, as under torchrun


@dataclass(frozen=True)
class Place:
    """This process among the ranks. Without a rendezvous, it has yet to start them."""

    world_size: int = 1
    ranks_per_node: int = 1
    rank: int = 0
    local_rank: int = 0
    rendezvous: str | None = None

    @staticmethod
    def of(env: Mapping[str, str]) -> "Place":
        if "RANK" in env and "WORLD_SIZE" in env:  # torchrun, or `start_ranks`
            world_size, rank = int(env["WORLD_SIZE"]), int(env["RANK"])
            told = env.get("LOCAL_WORLD_SIZE") or env.get("SLURM_STEP_TASKS_PER_NODE")
            per_node = _first_number(told) if told else min(world_size, torch.cuda.device_count() or world_size)
            local_rank = int(env.get("LOCAL_RANK", rank))
            return Place(world_size, per_node, rank, local_rank, env.get("PLAIT_RENDEZVOUS", "env://"))
        if int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1:  # srun; a batch script alone does not have this variable
            nodes = re.sub(r"\[(\d+)[^]]*]", r"\1", env["SLURM_STEP_NODELIST"]).split(",")  # gpu[07-09] -> gpu07
            port = 15000 + (16 * int(env["SLURM_JOB_ID"]) + int(env["SLURM_STEP_ID"])) % 15000
            address = f"tcp://{env.get('MASTER_ADDR', nodes[0])}:{env.get('MASTER_PORT', port)}"
            per_node = _first_number(env["SLURM_STEP_TASKS_PER_NODE"])
            rank, local_rank = int(env["SLURM_PROCID"]), int(env["SLURM_LOCALID"])
            return Place(int(env["SLURM_STEP_NUM_TASKS"]), per_node, rank, local_rank, address)
        return Place()


def _first_number(text: str) -> int:
    return int(re.split(r"\D", text)[0])  # Slurm writes 8(x4)


def find_place(settings: Settings) -> Place:
    place, devices = Place.of(os.environ), settings.devices or 1
    if place.rendezvous is None:
        place = Place(devices, devices)
    require(
        settings.devices in (None, place.ranks_per_node),
        f"--devices is {settings.devices}, but the launcher started {place.ranks_per_node} per node; leave it out",
    )
    require(
        settings.num_nodes is None or settings.num_nodes * place.ranks_per_node == place.world_size,
        f"--num-nodes is {settings.num_nodes}, but there are {place.world_size} rank(s), {place.ranks_per_node} per "
        "node; start several nodes with torchrun or srun",
    )
    return place


def start_ranks(settings: Settings, count: int) -> None:
    """Run `count` ranks on this machine, and end as the first that fails does."""
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "config.yaml")
        config.write_text(yaml.safe_dump(asdict(settings)))
        loopback = socket.if_indextoname(1)
        env = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // count)), "GLOO_SOCKET_IFNAME": loopback}
        env |= {"NCCL_SOCKET_IFNAME": loopback, **os.environ, "WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
        env["PLAIT_RENDEZVOUS"] = f"file://{folder}/rendezvous"
        env["PLAIT_LAUNCHER"] = str(os.getpid())
        command = [sys.executable, str(TRAIN_PY), "--config", str(config)]
        ranks = [subprocess.Popen(command, env=env | {"RANK": str(rank)}) for rank in range(count)]
        try:
            with on_signal(signal.SIGTERM, lambda: _terminate(ranks)):
                while not any(codes := [process.poll() for process in ranks]) and None in codes:
                    time.sleep(0.05)
        finally:
            _stop(ranks)
    for rank, code in enumerate(codes):
        if code and code < 0:
            print(f"error: rank {rank} was killed by {signal.Signals(-code).name}", file=sys.stderr)
    if any(codes):
        raise SystemExit(max(1, *(code or 0 for code in codes)))


def _terminate(processes: list[subprocess.Popen]) -> None:
    for process in processes:
        process.terminate()


def _stop(processes: list[subprocess.Popen]) -> None:
    deadline = time.monotonic() + GRACE_SECONDS
    _terminate(processes)
    for process in processes:
        try:
            process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


@contextmanager
def join(settings: Settings, place: Place) -> Iterator[Grid]:
    """Take a device, meet the other ranks and make the groups. On leaving, the interpreter is ready for another run."""
    with ExitStack() as stack:
        if "PLAIT_LAUNCHER" in os.environ or dist.is_torchelastic_launched():
            stack.enter_context(follow_launcher(int(os.environ.get("PLAIT_LAUNCHER", PARENT))))
        device = torch.device("cpu")
        if settings.accelerator == "cuda":
            device = _take_gpu(place)
            if settings.deterministic:
                os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
                stack.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
                torch.use_deterministic_algorithms(True)
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))  # dropout reseeds them
        if place.world_size == 1:
            yield Grid(device)
            return
        timeout = timedelta(minutes=settings.distributed_timeout_minutes)
        if not dist.is_initialized():  # the default group cannot be made twice, so it lasts as long as the process
            backend = "nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, place.rendezvous, timeout, place.world_size, place.rank)
            atexit.register(dist.destroy_process_group)
        with fail_together(timeout):
            grid = make_grid(settings, device, nccl_options(settings.nccl_communicator_config_path))
            stack.enter_context(closing(grid))
            yield grid


def _take_gpu(place: Place) -> torch.device:
    cards = torch.cuda.device_count()
    if place.world_size > cards and os.environ.get("LOCAL_WORLD_SIZE") == str(place.world_size):
        # NCCL refuses two ranks on a card unless they seem to be on different hosts. Good for trying a layout; slow.
        os.environ.update(NCCL_HOSTID=f"rank-{place.rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        if place.rank == 0:
            print(f"note: {place.world_size} ranks share {cards} GPU(s), and talk through sockets", flush=True)
    device = torch.device("cuda", place.local_rank % cards)
    torch.cuda.set_device(device)
    return device


def exit_with(error: BaseException) -> NoReturn:
    """End on a mistake that every rank has found on its own, with one message per node."""
    if isinstance(error, UserError) and Place.of(os.environ).local_rank:
        time.sleep(5)  # the launcher stops us as soon as the node's first rank has spoken
    end(error)
