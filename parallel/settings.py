"""The settings that say where the work is done. None of them changes the result, dropout and FP8 aside."""

from dataclasses import dataclass
from typing import Annotated, Literal


@dataclass(kw_only=True)
class LayoutSettings:
    devices: Annotated[int | None, "ranks per node; without a launcher, train.py starts them itself"] = None
    num_nodes: Annotated[int | None, "checked against what the launcher started"] = None
    accelerator: Annotated[Literal["auto", "cpu", "cuda"], "auto: a GPU if there is one"] = "auto"

    tensor_parallel_size: Annotated[int, "TP: ranks that share each matrix"] = 1
    sequence_parallel: Annotated[bool, "under TP, also share the tokens between the matmuls"] = True
    context_parallel_size: Annotated[int, "CP: ranks that share each sequence"] = 1
    pipeline_model_parallel_size: Annotated[int, "PP: stages of consecutive layers"] = 1
    virtual_pipeline_model_parallel_size: Annotated[
        int | None, "chunks of layers per stage (unset: 2 if interleaved, else 1)"
    ] = None
    pipeline_schedule: Annotated[
        Literal["1f1b", "interleaved", "zero-bubble"] | None, "unset: interleaved with several chunks, else 1f1b"
    ] = None
    pipeline_layers: Annotated[list[int] | None, "layers in each chunk, in order (unset: balanced by FLOPs)"] = None

    sharding: Annotated[
        Literal["none", "optimizer", "grad", "full", "hybrid"],
        "what the data-parallel ranks divide among them: DDP, ZeRO 1, 2, 3, or ZeRO 3 within each node",
    ] = "optimizer"
    hybrid_shard_size: Annotated[int | None, "ranks per copy under hybrid sharding (unset: those of a node)"] = None
    optimizer_cpu_offload: Annotated[bool, "keep master weights and Adam's moments in host memory"] = False
    overlap_grad_reduce: Annotated[bool, "reduce gradients during the backward pass"] = True
    overlap_param_gather: Annotated[bool, "gather the next layer's weights during this one"] = True

    activation_checkpointing: Annotated[
        bool | None, "recompute layers in the backward pass (unset: on if the number of layers is given)"
    ] = None
    activation_checkpoint_recompute_num_layers: Annotated[
        int | None, "keep only the input of every so many layers (unset: 1)"
    ] = None
    nested_recompute: Annotated[bool, "recompute those layers twice, so as to hold one layer's activations"] = False
    selective_activation_checkpointing: Annotated[bool, "recompute the attention core, and nothing else"] = False

    use_tp_pp_dp_mapping: Annotated[bool, "number the ranks tp-cp-pp-dp, not tp-cp-dp-pp"] = False
    distributed_timeout_minutes: Annotated[float, "give up on a collective after this long"] = 30.0
    nccl_communicator_config_path: Annotated[str | None, "a YAML file of NCCL options per group"] = None
    use_sharp: Annotated[bool, "reserve the switches' in-network reduction for the gradients"] = False

    def shard_count(self, same_weights: int) -> int:
        """Of so many ranks that hold the same weights, how many divide one copy of the optimizer."""
        return {"none": 1, "hybrid": self.hybrid_shard_size}.get(self.sharding) or same_weights

    @property
    def shards_grads(self) -> bool:
        return self.sharding == "grad" or self.shards_weights

    @property
    def shards_weights(self) -> bool:
        return self.sharding in ("full", "hybrid")

    @property
    def segment_size(self) -> int:
        """Layers that go backward from one tape; 0 for a whole chunk."""
        return 1 if self.recompute_every and self.nested_recompute else self.recompute_every

    @property
    def recompute_every(self) -> int:
        """Layers per input that is kept; 0 when whole layers are not recomputed."""
        if self.selective_activation_checkpointing or self.activation_checkpointing is False:
            return 0
        return self.activation_checkpoint_recompute_num_layers or int(bool(self.activation_checkpointing))
