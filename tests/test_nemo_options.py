"""Each option of NeMo's Evo2 and GPT scripts, as typed, and its effect. test_monitors.py has the monitors'."""

import json
import os
import re
import signal
import threading
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import yaml
from harness import ROOT, TINY, as_flags, observe, on_ranks, read_metrics, run_script, write_tokens
from test_precision import emulated

import train
from errors import UserError
from run.build import count_parameters
from run.flags import read_flags
from run.parse import load

EVO2_SCRIPT = """-d --dataset-config --mock-data --dataset-dir --experiment-dir --num-nodes --devices
--tensor-parallel-size --pipeline-model-parallel-size --context-parallel-size --sequence-parallel --seq-length
--micro-batch-size --global-batch-size --grad-acc-batches --max-steps --val-check-interval --limit-val-batches
--log-every-n-steps --model-size --hybrid-override-pattern --num-layers --add-bias-output --hidden-dropout
--attention-dropout --no-fp32-residual-connection --seq-len-interpolation-factor --no-renormalize-loss
--eod-pad-in-loss-mask --cross-entropy-loss-fusion --lr --min-lr --warmup-steps --wd --clip-grad --seed --workers --fp8
--fp8-wgrad --grad-reduce-in-fp32 --no-average-in-collective --overlap-grad-reduce --overlap-param-gather
--align-param-gather --no-aligned-megatron-ddp --use-megatron-comm-overlap-8k --tp-comm-overlap-backend
--no-activation-checkpointing --selective-activation-checkpointing --activation-checkpoint-recompute-num-layers
--ckpt-dir --restore-optimizer-from-ckpt --disable-checkpointing --ckpt-format --ckpt-async-save --enable-preemption
--gc-interval --debug-ddp-parity-freq --log-parameters-and-shapes --tflops-callback --nsys-profiling --nsys-start-step
--nsys-end-step --nsys-ranks --no-wandb --wandb-project --wandb-run-id --wandb-group --wandb-job-type"""
GPT_SCRIPT = "--data-path --vocab-path --merges-path --index-mapping-dir --no-masked-softmax-fusion"

NARROW = TINY | {"model_size": "test", "hidden_size": 32, "ffn_hidden_size": 16, "global_batch_size": 4}
NARROW |= {"num_groups_hyena_short": 4, "num_groups_hyena_medium": 4}
QKV = "layers.3.mixer.qkv.weight"


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    return NARROW | {"data_path": write_tokens(tmp_path_factory.mktemp("dna") / "dna", [list(b"ACgtA\0")] * 400)}


def watch(settings, flags=""):
    """Train, and note what the layers were given and how often they ran."""
    run = SimpleNamespace(batches=[], validated=0, calls=Counter(), threads=0, prefetched=False, in_flight=False)

    def build(s, grid, real=train.build):
        store, pipeline, fp8 = real(s, grid)
        blocks = [block for segments in pipeline.chunks.values() for segment in segments for block in segment]

        def before_block(block, arguments):
            if arguments[0].dropout_key:
                run.calls[getattr(block, "index", "embedding")] += 1
            if block is blocks[0] and grid.pp.size == 1 and len(run.batches) == 1:
                run.prefetched |= all(bucket.gathering for bucket in store.of_block[blocks[1]])

        def run_batches(batches, scale=None, real=pipeline.run):
            run.batches += [batches] * (scale is not None)
            run.validated += scale is None
            run.threads = max(run.threads, sum(t.name.startswith("loader") for t in threading.enumerate()))
            with torch.autograd.graph.saved_tensors_hooks(lambda x: run.saved.append(x.numel()) or x, lambda x: x):
                return real(batches, scale)

        def reduce(block, last, real=store.reduce):
            real(block, last)
            run.in_flight |= bool(store.in_flight)

        for block in blocks:
            block.register_forward_pre_hook(before_block)
        pipeline.run, store.reduce, run.saved = run_batches, reduce, []
        return store, pipeline, fp8

    with mock.patch.object(train, "build", build):
        vars(run).update(observe(settings | read_flags(flags.split())))
    run.first, run.loss, run.lr = run.batches[0][0], *([m[key] for m in run.metrics] for key in ("loss", "lr"))
    run.change = {name: run.final[name] - x for name, x in run.initial.items()}
    return run


@pytest.fixture(scope="module")
def base(settings):
    return watch(settings)


def close(got, want, rel=1e-5):
    return got == pytest.approx(want, rel=rel)


def shapes(run):
    return [tuple(batch.tokens.shape) for batch in run.batches[0]]


EFFECTS = {
    "--seq-length 10": lambda run, base: shapes(run) == [(4, 10)],
    "--micro-batch-size 2": lambda run, base: shapes(run) == [(2, 16)] * 2 and close(run.loss, base.loss),
    "--global-batch-size 3": lambda run, base: shapes(run) == [(3, 16)],
    "--grad-acc-batches 3 --micro-batch-size 2 --global-batch-size none": lambda run, _: shapes(run) == [(2, 16)] * 3,
    "--max-steps 3": lambda run, base: len(run.loss) == 3,
    "--val-check-interval 1": lambda run, base: (run.validated, base.validated) == (2, 1),
    "--limit-val-batches 3": lambda run, base: run.validated == 3,
    "--model-size test_nv": lambda run, base: run.final.keys() - base.final.keys() == {"layers.0.mixer.skip"},
    "--hybrid-override-pattern H* --num-layers 2": lambda run, _: (
        "layers.0.mixer.p" in run.final and len(run.calls) == 3
    ),
    "--add-bias-output": lambda run, base: not run.initial["head.bias"].any() and run.final["head.bias"].any(),
    "--hidden-dropout 0.5": lambda run, base: run.loss[0] != base.loss[0],
    "--attention-dropout 0.5": lambda run, base: run.loss[0] != base.loss[0],
    "--seq-len-interpolation-factor 4": lambda run, base: run.loss[0] != base.loss[0],
    "--no-fp32-residual-connection --precision bf16": lambda run, base: run.first.stream_format[1] == torch.bfloat16,
    "--no-renormalize-loss": lambda run, base: close(run.loss[0], base.loss[0] * base.first.loss_weights.mean().item()),
    "--eod-pad-in-loss-mask": lambda run, base: (
        torch.equal(run.first.loss_weights, base.first.loss_weights * (base.first.labels != 0))
        and base.first.loss_weights.all()
    ),
    "--lr 0.5 --min-lr 0.25": lambda run, base: close(run.lr, [0.5, 0.375]),
    "--warmup-steps 9": lambda run, base: close(run.lr, [3e-5, 6e-5]),
    "--wd 100": lambda run, base: run.final[QKV].norm() < 0.97 * base.final[QKV].norm(),
    "--clip-grad 0": lambda run, base: run.change[QKV].norm() > 2 * base.change[QKV].norm(),
    "--seed 5": lambda run, base: not torch.equal(run.initial[QKV], base.initial[QKV]),
    "--workers 2": lambda run, base: run.threads > 0 == base.threads and run.loss == base.loss,
    "--activation-checkpoint-recompute-num-layers 2": lambda run, base: (
        [run.calls[layer] for layer in range(4)] == [4, 4, 2, 2] and run.loss == base.loss
    ),
    "--activation-checkpoint-recompute-num-layers 2 --no-activation-checkpointing": lambda run, base: run.calls[0] == 2,
    "--activation-checkpoint-recompute-num-layers 2 --selective-activation-checkpointing": lambda run, base: (
        run.calls[0] == 2 and sum(run.saved) < sum(base.saved) and run.loss == base.loss
    ),
    "--gc-interval 0 --debug-ddp-parity-freq 0 --num-nodes 1 --devices 1": lambda run, base: run.loss == base.loss,
}


@pytest.mark.parametrize("flags", EFFECTS)
def test_option_has_its_effect(settings, base, flags):
    assert EFFECTS[flags](watch(settings, flags), base)


def test_options_without_a_meaning_say_so_in_a_line_each(settings, base, capsys):
    flags = "--cross-entropy-loss-fusion --no-average-in-collective --align-param-gather --no-aligned-megatron-ddp "
    flags += "--use-megatron-comm-overlap-8k --tp-comm-overlap-backend=mpi --ckpt-format=zarr --tflops-callback "
    flags += "--no-masked-softmax-fusion --enable-preemption --fp8-wgrad --wandb-run-id=a --wandb-group=b "
    flags += "--wandb-job-type=c --nsys-profiling"
    assert watch(settings, flags).metrics == base.metrics
    noted = re.findall(r"^note: (\S+) has no effect", capsys.readouterr().out, re.MULTILINE)
    assert sorted(noted) == sorted(flag.split("=")[0] for flag in flags.split())


def test_fp8_options(settings):
    with emulated():
        off, on, wgrad, implied = (
            watch(settings, f"--precision bf16 --max-steps 1 {flags}")
            for flags in ("", "--fp8", "--fp8 --fp8-wgrad", "--fp8 --use-megatron-comm-overlap-8k")
        )
    assert off.loss != on.loss == wgrad.loss
    assert not torch.equal(on.grads[0][QKV], wgrad.grads[0][QKV])
    assert torch.equal(implied.grads[0][QKV], wgrad.grads[0][QKV])


def on_a_rank(case):
    run = watch(*case)
    held = {name: tuple(p.shape) for bucket in run.store.buckets for name, p in bucket.parameters.items()}
    return {key: getattr(run, key) for key in ("loss", "prefetched", "in_flight")} | {
        "qkv": held.get(QKV),
        "stream": run.first.stream_format[0],
        "sent": run.grid.shards.bytes_sent,
    }


def test_layout_options(settings, base):
    on = "--overlap-grad-reduce --overlap-param-gather --grad-reduce-in-fp32"
    want = {
        "--tensor-parallel-size 2 --sequence-parallel": {"qkv": (48, 32), "stream": (32, 32)},
        "--tensor-parallel-size 2 --no-sequence-parallel": {"qkv": (48, 32), "stream": (64, 32)},
        "--pipeline-model-parallel-size 2": {"qkv": None},
        "--context-parallel-size 2": {"qkv": (96, 32), "stream": (32, 32)},
        on: {"prefetched": True, "in_flight": True},
        on.replace("--", "--no-"): {"prefetched": False, "in_flight": False},
    }
    got = [first for first, _ in on_ranks(2, on_a_rank, [(settings, flags) for flags in want])]
    for flags, seen in zip(want, got):
        assert {key: seen[key] for key in want[flags]} == want[flags] and close(seen["loss"], base.loss, 1e-4), flags
    assert got[-1]["sent"] < got[-2]["sent"]


def test_an_evo2_command_line_works_as_typed(tmp_path):
    write_tokens(tmp_path / "dna", [list(b"ACGT\0")] * 400)
    blend = [
        {"dataset_prefix": "dna", "dataset_split": split, "dataset_weight": 1} for split in ("train", "validation")
    ]
    (tmp_path / "blend.yaml").write_text(yaml.safe_dump(blend))
    flags = "--devices 2 --model-size test --grad-acc-batches 2 --no-wandb --ckpt-async-save --enable-preemption "
    flags += f"-d {tmp_path}/blend.yaml --dataset-dir {tmp_path} --experiment-dir {tmp_path}/run --max-steps 3 "
    flags += "--log-every-n-steps 2 --debug-ddp-parity-freq 2 --log-parameters-and-shapes --fp8-wgrad"
    narrow = {name: value for name, value in NARROW.items() if name != "global_batch_size"}
    result = run_script("train.py", *as_flags(narrow), *flags.split())
    assert (result.returncode, result.stderr) == (0, "")
    assert [record["step"] for record in read_metrics(tmp_path / "run")] == [2, 3]
    assert (tmp_path / "run" / "checkpoints" / "step-00000003" / "rank-00001.safetensors").exists()
    assert "4 x 16 = 64 tokens" in result.stdout
    assert [result.stdout.count(text) for text in ("note: ", "all copies", QKV, "steady ")] == [2, 2, 1, 1]


def test_mock_data_is_uniform_over_the_vocabulary():
    tokens = watch(NARROW, "--mock-data --vocab-size 512").first.tokens
    assert tokens.min() < 64 and 448 <= tokens.max() < 512


def test_checkpoint_options(tmp_path, settings):
    trained = watch(settings, f"--experiment-dir {tmp_path}/a")
    fresh, warm = (watch(settings, f"--ckpt-dir {tmp_path}/a {x}") for x in ("", "--restore-optimizer-from-ckpt"))
    assert trained.loss[0] > fresh.loss[0] == warm.loss[0] and fresh.loss[1] != warm.loss[1]
    only_validate = f"--ckpt-dir {tmp_path}/a --max-steps 1 --lr 0 --disable-checkpointing"
    validated = watch(settings, f"--experiment-dir {tmp_path}/b {only_validate}")
    assert all(torch.equal(x, trained.final[name]) for name, x in validated.final.items()) and validated.validated
    assert not (tmp_path / "b" / "checkpoints").exists()


def test_training_goes_on_during_an_async_save_and_sigterm_saves(tmp_path, settings, monkeypatch):
    disk_ready, published = threading.Event(), []

    def learning_rate(step, *_):
        if step == 1:
            published.append((tmp_path / "checkpoints" / "step-00000001").exists())
            disk_ready.set()
            signal.raise_signal(signal.SIGTERM)
        return 1e-3

    monkeypatch.setattr(train, "learning_rate", learning_rate)
    monkeypatch.setattr(os, "fsync", lambda _: threading.current_thread().name == "MainThread" or disk_ready.wait(30))
    watch(
        settings, f"--experiment-dir {tmp_path} --ckpt-async-save --enable-preemption --save-interval 1 --max-steps 9"
    )
    assert published == [False] and max((tmp_path / "checkpoints").iterdir()).name == "step-00000002"


def test_the_gpt_script_and_its_own_checks(tmp_path):
    pytest.importorskip("tokenizers")
    (tmp_path / "vocab.json").write_text(json.dumps({"a": 0, "b": 1, "ab": 2, "<|endoftext|>": 3}))
    (tmp_path / "merges.txt").write_text("#version: 0.2\na b\n")
    data = write_tokens(tmp_path / "tokens", [[0, 2, 1, 3] * 9] * 100)
    flags = f"--devices 1 --max-steps 2 --experiment-dir {tmp_path}/run --data-path {data} --no-masked-softmax-fusion "
    flags += (
        f"--vocab-path {tmp_path}/vocab.json --merges-path {tmp_path}/merges.txt --index-mapping-dir {tmp_path}/map"
    )
    small = TINY | {"model_size": "gpt-124m", "num_layers": 1, "vocab_size": None, "precision": "bf16"}
    run = watch(small | {"lr": 1e-9, "min_lr": 1e-9, "wd": 1e8}, flags)
    assert run.final["embedding.weight"].shape == (4, 24)
    parameters = {name: p for bucket in run.store.buckets for name, p in bucket.parameters.items()}
    for name, p in parameters.items():
        assert (p.dtype, p.grad.dtype) == (torch.bfloat16 if p.dim() == 2 else torch.float32, torch.float32), name
        kept = 0.9**2 if p.dim() == 2 else 1.0  # two groups: matrices decay, vectors do not
        torch.testing.assert_close(run.final[name], kept * run.initial[name], atol=1e-7, rtol=1e-5)
    assert count_parameters(load({"model_size": "gpt-124m", "seq_length": 1024})) == 124_439_808  # GPT-2's


def test_index_mapping_dir_is_the_cache(tmp_path):
    (tmp_path / "dna.fa").write_text(">a\n" + "ACGT" * 999)
    watch(NARROW, f"--data-path {tmp_path}/dna.fa --index-mapping-dir {tmp_path}/map")
    assert list((tmp_path / "map").rglob("*.idx"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num-nodes 2", "--num-nodes is 2, but there are 1"),
        ("--ckpt-format pickle", "--ckpt-format: invalid choice"),
        ("--mock-data -d blend.yaml", "--dataset-config and --mock-data each choose the data"),
        ("--nsys-profiling --nsys-start-step 1 --nsys-end-step 1", "--nsys-end-step 1 must be above"),
        ("--nsys-profiling --nsys-start-step 2", "--nsys-start-step 2 must be below --max-steps 2"),
        ("--nsys-profiling --nsys-ranks 0 1", "--nsys-ranks names 1, but the ranks are 0 to 0"),
        ("--nsys-profiling --torch-profiling", "give only one"),
        ("--enable-premption", "did you mean --enable-preemption"),
    ],
)
def test_refusal(flags, message):
    with pytest.raises(UserError, match=message):
        watch(NARROW, flags)


def test_every_option_is_in_the_help_and_the_manual(capsys):
    with pytest.raises(SystemExit):
        read_flags(["--help"])
    in_help = re.sub(r"--\[no-](\S+)", r"--\1 --no-\1", capsys.readouterr().out)
    for text in (in_help, (ROOT / "docs" / "nemo.md").read_text()):
        assert set(f"{EVO2_SCRIPT} {GPT_SCRIPT}".split()) - set(re.findall(r"-[\w-]+", text)) == set()
