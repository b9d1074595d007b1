"""Time whole optimizer steps of a peer trainer on one GPU; print one JSON line.

    python benchmarks/peer_step.py WORKLOAD PEER [--fp8] [--recompute [--every LAYERS]] [--seq N] [--mbs N] [--gbs N]

PEER is `nemo` (NeMo's models on Megatron-Core and Transformer Engine, with Megatron's gradient
buffers and distributed Adam, without Lightning's overhead) or `titan` (torchtitan's Llama under
FSDP2 and torch.compile; float8 by torchao). Both keep fp32 master weights and Adam state, compute
in bf16, clip at 1.0, and read random tokens that are already on the GPU. Written for torch 2.11,
transformer-engine 2.12.0, megatron-core 0.16.1, nemo-toolkit 2.7.3, causal-conv1d 1.6.1, torchtitan 0.2.2
and torchao 0.17.0; the last five can be installed with --no-deps.
"""

import argparse
import importlib.util
import json
import os
import statistics
import sys
import time
import types
from functools import partial
from pathlib import Path
from unittest.mock import MagicMock

import torch
import torch.distributed as dist
import torch.nn.functional as F

EVO2 = dict(family="hyena", vocab=512, seq=8192)
LLAMA = dict(family="llama", vocab=128256, heads=32, kv=8, seq=8192)
WORKLOADS = {
    "gpt-124m": dict(family="gpt", layers=12, hidden=768, ffn=3072, heads=12, vocab=50304, seq=2048, mbs=32, gbs=32),
    "llama-1b": dict(LLAMA, layers=16, hidden=2048, ffn=8192, mbs=1, gbs=8),
    "llama-8b-8l": dict(LLAMA, layers=8, hidden=4096, ffn=14336, mbs=1, gbs=8),
    "evo2-1b": dict(
        EVO2, pattern="SDH*SDHSDH*SDHSDH*SDHSDH*", hidden=1920, ffn=5120, heads=15, groups=128, every=5, mbs=2, gbs=8
    ),
    "evo2-test": dict(EVO2, pattern="SDH*", hidden=4096, ffn=11008, heads=32, groups=256, every=2, mbs=2, gbs=8),
    "evo2-small": dict(EVO2, pattern="SDH*", hidden=256, ffn=688, heads=4, groups=16, seq=1024, mbs=8, gbs=8),
}


def skip_package_init(*names: str) -> None:
    """Let a package's submodules be imported without the many dependencies of its __init__."""
    for name in names:
        root, *rest = name.split(".")
        base = (
            sys.modules[root].__path__
            if root in sys.modules
            else importlib.util.find_spec(root).submodule_search_locations
        )
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(Path(list(base)[0], *rest))]


def nemo_step(w: types.SimpleNamespace):
    # Megatron's output layer wants one GEMM from Apex; torch's does the same.
    sys.modules["fused_weight_gradient_mlp_cuda"] = types.SimpleNamespace(
        wgrad_gemm_accum_fp32=lambda x, dy, grad: grad.add_(torch.mm(dy.t(), x, out_dtype=torch.float32))
    )
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.core.transformer.module import Float16Module
    from megatron.core.transformer.transformer_config import TransformerConfig

    w.wait()
    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    options = dict(
        num_layers=len(w.pattern) if w.family == "hyena" else w.layers,
        hidden_size=w.hidden,
        ffn_hidden_size=w.ffn,
        num_attention_heads=w.heads,
        bf16=True,
        params_dtype=torch.bfloat16,
        pipeline_dtype=torch.bfloat16,
        bias_dropout_fusion=True,
        bias_activation_fusion=True,
        gradient_accumulation_fusion=True,
        hidden_dropout=0.1,
        attention_dropout=0.1,
        cross_entropy_loss_fusion=True,
        cross_entropy_fusion_impl="te",
    )
    if w.family != "gpt":
        options.update(
            normalization="RMSNorm",
            gated_linear_unit=True,
            add_bias_linear=False,
            apply_rope_fusion=True,
            hidden_dropout=0.0,
            attention_dropout=0.0,
        )
    if w.family == "llama":
        options.update(activation_func=F.silu, num_query_groups=w.kv)
    if w.family == "hyena":
        options.update(bias_activation_fusion=False, fp32_residual_connection=True, layernorm_epsilon=1e-6)
    if w.fp8:
        options.update(fp8="hybrid", fp8_amax_history_len=16, fp8_amax_compute_algo="max")
    if w.recompute:
        options.update(
            recompute_granularity="full", recompute_method="uniform", recompute_num_layers=getattr(w, "every", 1)
        )
    config = TransformerConfig(**options)

    if w.family == "hyena":
        path = ["nemo", "collections", "llm", "gpt", "model", "megatron", "hyena"]
        skip_package_init(*(".".join(path[: n + 1]) for n in range(len(path))))
        from nemo.collections.llm.gpt.model.megatron.hyena.hyena_layer_specs import get_hyena_stack_spec
        from nemo.collections.llm.gpt.model.megatron.hyena.hyena_model import HyenaModel

        vars(config).update(
            add_bias_output=False,
            to_upper="normalized_weighted",
            use_short_conv_bias=False,
            use_subquadratic_ops=False,
            plain_row_linear=False,
        )
        model = HyenaModel(
            config,
            get_hyena_stack_spec(),
            w.vocab,
            w.seq,
            w.hidden,
            w.groups,
            w.groups,
            hybrid_override_pattern=w.pattern,
            hyena_init_method="small_init",
            hyena_output_layer_init_method="wang_init",
        )
    else:
        from megatron.core.models.gpt import GPTModel
        from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec

        model = GPTModel(
            config,
            get_gpt_layer_with_transformer_engine_spec(),
            w.vocab,
            w.seq,
            position_embedding_type="learned_absolute" if w.family == "gpt" else "rope",
            share_embeddings_and_output_weights=w.family == "gpt",
        )
    buffers = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=True)
    model = DistributedDataParallel(config, buffers, Float16Module(config, model.cuda()))
    config.finalize_model_grads_func = finalize_model_grads
    optimizer = get_megatron_optimizer(
        OptimizerConfig(lr=1e-4, bf16=True, params_dtype=torch.bfloat16, clip_grad=1.0, use_distributed_optimizer=True),
        [model],
    )
    positions = torch.arange(w.seq, device="cuda").expand(w.mbs, -1)
    extra = dict(loss_mask=torch.ones(w.mbs, w.seq, device="cuda")) if w.family == "hyena" else {}

    def forward(batches, model):
        tokens = next(batches)
        losses = model(tokens[:, :-1].contiguous(), positions, None, labels=tokens[:, 1:].contiguous(), **extra)
        return losses, lambda losses: (losses.float().mean(), {"loss": losses.detach().float().mean()})

    def step(batches):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        out = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iter(batches),
            model=[model],
            num_microbatches=len(batches),
            seq_length=w.seq,
            micro_batch_size=w.mbs,
        )
        optimizer.step()
        return out[-1]["loss"]

    return step, model


def titan_step(w: types.SimpleNamespace):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    skip_package_init(
        *("torchtitan" + p for p in ("", ".models", ".models.llama3", ".protocols", ".components", ".tools"))
    )
    for name in ("config", "components.tokenizer", "protocols.state_dict_adapter", "protocols.train_spec"):
        sys.modules[f"torchtitan.{name}"] = MagicMock()
    from torchtitan.protocols.model import ModelProtocol

    sys.modules["torchtitan.protocols.train_spec"].ModelProtocol = ModelProtocol
    from torchtitan.models.llama3.model.args import TransformerModelArgs
    from torchtitan.models.llama3.model.model import Transformer

    w.wait()
    with torch.device("cuda"), torch.no_grad():
        model = Transformer(
            TransformerModelArgs(
                dim=w.hidden,
                n_layers=w.layers,
                n_heads=w.heads,
                n_kv_heads=w.kv,
                max_seq_len=w.seq,
                multiple_of=w.ffn,
                ffn_dim_multiplier=0.5,
            )
        )  # rounds the FFN width up to w.ffn
        model.init_weights()
    if w.fp8:
        from torchao.float8 import convert_to_float8_training

        convert_to_float8_training(model.layers)
    shard = partial(
        fully_shard, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32), reshard_after_forward=False
    )
    for name, block in model.layers.items():
        model.layers[name] = shard(torch.compile(block, fullgraph=True))
    shard(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    loss_fn = torch.compile(lambda logits, labels: F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten()))

    def step(batches):
        optimizer.zero_grad()
        for tokens in batches:
            loss = loss_fn(model(tokens[:, :-1]), tokens[:, 1:].contiguous())
            (loss / len(batches)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        return loss.detach()

    return step, model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("peer", choices=("nemo", "titan"))
    for flag in ("fp8", "recompute", "profile", "when-told"):
        parser.add_argument(f"--{flag}", action="store_true")
    for size in ("seq", "mbs", "gbs", "every", "layers"):
        parser.add_argument(f"--{size}", type=int, default=argparse.SUPPRESS)
    args = vars(parser.parse_args())
    w = types.SimpleNamespace(**(WORKLOADS[args["workload"]] | args))
    w.wait = input if w.when_told else lambda: None  # compare.py lets us import while another contender runs
    if w.peer == "titan" and (w.family != "llama" or w.recompute):
        parser.error("titan runs the llama workloads only, without --recompute")

    os.environ.setdefault("LOCAL_RANK", "0")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    step, model = {"nemo": nemo_step, "titan": titan_step}[w.peer](w)

    def timed() -> tuple[float, float]:
        batches = list(torch.randint(w.vocab, (w.gbs // w.mbs, w.mbs, w.seq + 1), device="cuda"))
        torch.cuda.synchronize()
        start = time.perf_counter()
        loss = step(batches).item()
        torch.cuda.synchronize()
        return time.perf_counter() - start, loss

    seconds, losses = zip(*(timed() for _ in range(8)))
    median = statistics.median(seconds[3:])
    print(
        json.dumps(
            dict(
                args,
                seq=w.seq,
                mbs=w.mbs,
                gbs=w.gbs,
                tokens_per_s=round(w.gbs * w.seq / median),
                step_s=round(median, 4),
                peak_gib=round(torch.cuda.max_memory_allocated() / 2**30, 1),
                loss=round(losses[-1], 3),
                params=sum(p.numel() for p in model.parameters()),
                gpu=torch.cuda.get_device_name(),
            )
        )
    )
    if w.profile:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            timed()
        for event in sorted(profile.key_averages(), key=lambda e: -e.device_time_total)[:22]:
            print(f"{event.device_time_total / 1e3:8.1f} ms  {event.key[:110]}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
