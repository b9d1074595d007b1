"""Runs the real loop, on one rank or many, and keeps what a test needs to compare two runs."""

import json
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import train
from data.indexed import write_index
from model.cache import Cache
from model.sampling import advance
from run.build import whole_shapes

ROOT = Path(__file__).parent.parent
GOLDEN = ROOT / "tests" / "golden"

# Sizes that all differ, and a vocabulary that no TP size divides.
TINY = {"hidden_size": 24, "ffn_hidden_size": 20, "num_attention_heads": 4, "seq_length": 16, "vocab_size": 257}
TINY |= {"global_batch_size": 8, "max_steps": 2, "warmup_steps": 0, "limit_val_batches": 1, "val_check_interval": 9}
TINY |= {"accelerator": "cpu", "workers": 0, "clip_grad": 0.05, "adam_eps": 1e-4}
GPT = TINY | {"num_layers": 4, "normalization": "LayerNorm", "activation": "gelu", "add_bias_linear": True}
GPT |= {"position_embedding_type": "learned_absolute", "init_method_std": 0.2, "eod_mask_loss": True}
LLAMA = TINY | {"num_layers": 5, "num_query_groups": 2, "share_embeddings_and_output_weights": False}
EVO2 = TINY | {"hybrid_override_pattern": "SDH*H", "num_groups_hyena_short": 4, "num_groups_hyena_medium": 8}
EVO2 |= {"use_short_conv_bias": True, "add_attn_proj_bias": True, "add_bias_output": True}
MODELS = {"gpt": GPT, "llama": LLAMA, "evo2": EVO2}
SHORT = {"tp": "tensor_parallel_size", "cp": "context_parallel_size", "pp": "pipeline_model_parallel_size"}
SHORT |= {"v": "virtual_pipeline_model_parallel_size", "schedule": "pipeline_schedule", "micro": "micro_batch_size"}
SHORT |= {"every": "activation_checkpoint_recompute_num_layers", "selective": "selective_activation_checkpointing"}


def spelled_out(settings):
    return {SHORT.get(name, name): value for name, value in settings.items()}


def as_flags(settings):
    flags = []
    for name, value in spelled_out(settings).items():
        name = name.replace("_", "-")
        flags += [f"--{name}" if value else f"--no-{name}"] if isinstance(value, bool) else [f"--{name}", str(value)]
    return flags


def write_tokens(prefix, documents, dtype=np.uint16):
    np.concatenate(documents).astype(dtype).tofile(f"{prefix}.bin")
    write_index(Path(f"{prefix}.idx"), np.dtype(dtype), np.array([len(document) for document in documents]))
    return str(prefix)


def ragged_dna(folder):
    """Short documents with lower case and runs of N, so that micro-batches count unequal numbers of tokens."""
    rng = np.random.default_rng(0)
    letters = np.frombuffer(b"ACGTACGTacgtNNN", np.uint8)
    return write_tokens(folder / "dna", [np.append(rng.choice(letters, rng.integers(1, 30)), 0) for _ in range(1000)])


def read_metrics(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def observe(settings):
    """Train. Return the logged metrics, the whole weights before and after, and each step's whole gradients."""
    seen = {"metrics": [], "grads": []}

    def build(s, grid, real=train.build):
        store, pipeline, seen["fp8"] = real(s, grid)
        seen["weights"] = lambda: store.whole(lambda bucket: bucket.master.to(grid.device), whole_shapes(s))
        seen["initial"], seen["grid"] = seen["weights"](), grid

        def grad_norm(real=store.grad_norm):
            seen["grads"].append(store.whole(lambda bucket: bucket.grad_shard, whole_shapes(s, trainable_only=True)))
            return real()

        store.grad_norm = grad_norm
        seen["store"] = store
        return store, pipeline, seen["fp8"]

    def step(log, step, metrics, real=train.Log.step):
        seen["metrics"].append(dict(metrics))
        seen["final"] = seen["weights"]()
        real(log, step, metrics)

    folder = tempfile.TemporaryDirectory()
    with folder, mock.patch.object(train, "build", build), mock.patch.object(train.Log, "step", step):
        train.main(
            {"experiment_dir": folder.name, "disable_checkpointing": "experiment_dir" not in settings}
            | spelled_out(settings)
        )
    del seen["weights"]
    return seen


def numbers(seen):
    return {key: seen[key] for key in ("metrics", "grads", "initial", "final")}


def logits_of(model, tokens):  # [B, L] -> [B, L, V]
    return model.head.logits(advance(model, tokens, Cache(tokens.size(1)))[0]).unflatten(0, tokens.shape)


def assert_close(got, want, tolerance, name=""):
    """The largest difference, over the largest wanted value."""
    got, want = torch.as_tensor(got, dtype=torch.float64).cpu(), torch.as_tensor(want, dtype=torch.float64).cpu()
    assert got.shape == want.shape, name
    error, size = (got - want).abs().max(), want.abs().max()
    assert error <= tolerance * size, f"{name}: off by {error:.3g} in {size:.3g}"


def assert_same_run(got, want, tolerance):
    assert got["initial"].keys() == want["initial"].keys()
    for name, value in want["initial"].items():
        assert torch.equal(got["initial"][name], value), name
    for step, (ours, theirs) in enumerate(zip(got["metrics"], want["metrics"], strict=True)):
        assert ours.keys() == theirs.keys()
        for key in theirs:
            assert_close(ours[key], theirs[key], tolerance, f"{key} of step {step}")
        for name, grad in want["grads"][step].items():
            assert_close(got["grads"][step][name], grad, 10 * tolerance, f"gradient of {name} in step {step}")
    for name, value in want["final"].items():
        assert_close(got["final"][name], value, 10 * tolerance, f"final {name}")


def _rank(rank, world_size, folder, env, function, cases):
    os.environ.update(env, RANK=str(rank), WORLD_SIZE=str(world_size), PLAIT_RENDEZVOUS=f"file://{folder}/rendezvous")
    os.environ["LOCAL_WORLD_SIZE"] = str(world_size)
    torch.set_num_threads(1)
    results = []
    for case in cases:
        Path(folder, f"running-{rank}").write_text(repr(case))
        results.append(function(case))
    torch.save(results, f"{folder}/{rank}.pt")


def on_ranks(world_size, function, cases, timeout=300):
    """results[case][rank] of function(case). The ranks start once, forked from a process that has imported torch."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "numpy", "pytest", "torch._dynamo"])
    with tempfile.TemporaryDirectory() as folder:
        shared = (world_size, folder, dict(os.environ), function, cases)
        ranks = [context.Process(target=_rank, args=(rank, *shared)) for rank in range(world_size)]
        for process in ranks:
            process.start()
        ranks[0].join(timeout)
        for process in ranks:
            process.join(10 if ranks[0].exitcode == 0 else 0)
            process.kill()
        assert all(process.exitcode == 0 for process in ranks), Path(folder, "running-0").read_text()
        return list(zip(*(torch.load(f"{folder}/{rank}.pt") for rank in range(world_size))))


def run_script(*arguments, cwd=ROOT, env=None, timeout=120):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, cwd=cwd, env=os.environ | (env or {}), capture_output=True, text=True, timeout=timeout
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def start(*arguments, env=None):
    command = [sys.executable, *map(str, arguments)]
    env = os.environ | {"OMP_NUM_THREADS": "1"} | (env or {})
    return subprocess.Popen(
        command, cwd=ROOT, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True
    )


def finish(processes):
    try:
        errors = [process.communicate(timeout=90)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [process.returncode for process in processes], "".join(errors)


SLURM = {"SLURM_JOB_ID": "1", "SLURM_STEP_ID": "2", "SLURM_STEP_NUM_TASKS": "32", "SLURM_STEP_TASKS_PER_NODE": "8(x4)"}


def srun(count, *arguments):
    """Tasks as srun starts them. No launcher watches over them, so they have to end by themselves."""
    env = SLURM | {"SLURM_STEP_NUM_TASKS": str(count), "SLURM_STEP_TASKS_PER_NODE": str(count)}
    env |= {"SLURM_STEP_NODELIST": "127.0.0.1", "MASTER_PORT": str(free_port())}
    return [start(*arguments, env=env | {"SLURM_PROCID": str(r), "SLURM_LOCALID": str(r)}) for r in range(count)]
