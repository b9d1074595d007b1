"""The YAML file of NCCL options: `group: {option: value}`, with Megatron's names for both."""

from typing import Any, Literal

from errors import require
from run.parse import convert, read_mapping, suggestion

NCCL_GROUPS = ("default", "tp", "cp", "pp", "embd", "dp", "dp_cp", "intra_dp_cp")
MEGATRON_ONLY_GROUPS = (
    *("mp", "tp_cp", "tp_dp", "tp_dp_cp", "pos_embd", "hcp", "ep", "ep_dp", "ep_tp", "tp_ep_mp", "tp_ep_pp"),
    *("intra_ep_dp", "inter_ep_dp", "intra_dist_opt_instance"),
)
NCCL_OPTIONS = {
    "min_ctas": int,
    "max_ctas": int,
    "cga_cluster_size": int,
    "net_name": Literal["IB", "Socket"],
    "is_high_priority_stream": bool,
}


def nccl_options(path: str | None) -> dict[str, dict[str, Any]]:
    groups = {}
    for group, values in read_mapping(path).items() if path else ():
        known = NCCL_GROUPS + MEGATRON_ONLY_GROUPS
        require(group in known, f"{path}: {group} is not a process group{suggestion(group, known)}")
        require(isinstance(values, dict), f"{path}: {group} must hold options, such as max_ctas: 8")
        for key in values:
            require(key in NCCL_OPTIONS, f"{path}: {group}.{key} is not one of {', '.join(NCCL_OPTIONS)}")
        groups[group] = {key: convert(v, NCCL_OPTIONS[key], f"{path}: {group}.{key}") for key, v in values.items()}
    groups["dp_cp"] = groups.get("dp", {}) | groups.get("dp_cp", {})  # gradients are summed over dp and cp together
    return groups
