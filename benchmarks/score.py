"""Time `plait score` on one long random record, with freshly initialised weights.

python benchmarks/score.py 1000000 --model-size 1b
"""

import json
import sys
import time
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from run.build import hold, make_model
from run.flags import read_flags
from run.inference import NOT_TRAINING
from run.launch import Place, join
from run.parse import load
from run.resolve import resolve
from run.scoring import score


def main() -> None:
    s = resolve(load(read_flags(sys.argv[2:]) | NOT_TRAINING), 1, 1)
    record = torch.tensor(list(b"ACGT"))[torch.randint(4, (int(sys.argv[1]),))]
    with join(s, Place()) as grid:
        model = make_model(s, grid)
        hold(model, s, grid).fill(lambda name, spec: spec.initial_value(name, s.seed, grid.device))
        start = time.perf_counter()
        ((per_token, _),) = score(model, [record])
        seconds = round(time.perf_counter() - start, 1)
    peak = round(torch.cuda.max_memory_allocated() / 2**30, 1) if grid.device.type == "cuda" else None
    print(json.dumps({"seconds": seconds, "peak_gib": peak, "mean_log_likelihood": per_token.mean().item()}))


if __name__ == "__main__":
    main()
