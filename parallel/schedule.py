"""A pipeline schedule is a list of operations per stage. It can be printed and timed without starting a process.

The layers are cut into chunks, and chunk c lives on stage c % pp. Each micro-batch goes forward (F) through all
chunks and backward (B) again. With m micro-batches, and F, the input gradient and the weight gradient each taking
one unit of time per stage, a stage works for 3m and idles for:

    1f1b           3 (pp-1)       F0 F1 B0 F2 B1 F3 B2 B3                 stage 0 of 2, m = 4
    interleaved    3 (pp-1) / v   v chunks per stage, for v times the traffic
    zero-bubble      (pp-1)       F0 B0 F1 B1 W0 F2 B2 W1 F3 B3 W2 W3     stage 1 of 2, m >= pp

Zero-bubble (ZB-H1 of Qi et al., 2023) leaves the weight gradients (W) out of B, since no other stage waits for
them. Stage s puts them off by s micro-batches, so no stage holds more than the pp that 1F1B's first stage does.
"""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple


class Op(NamedTuple):
    kind: str  # F, B or W
    microbatch: int
    chunk: int


class Transfer(NamedTuple):
    """The result of `source` travels to another stage, where `target` needs it."""

    source: Op
    target: Op


def order(stage: int, stages: int, chunks: int, microbatches: int, kinds: str) -> list[Op]:
    """What one stage computes. `kinds` is F (validation), FB, or FBW (zero-bubble); `chunks` is v."""

    def nth(kind: str, n: int) -> Op:
        # The micro-batches go in rounds of `stages`, and a round visits all of a stage's chunks before the next.
        (round_, local), place = divmod(n // stages, chunks), n % stages
        local = local if kind == "F" else chunks - 1 - local
        return Op(kind, round_ * stages + place, local * stages + stage)

    downstream = stages - 1 - stage
    lead = downstream if chunks == 1 else 2 * downstream + (chunks - 1) * stages  # how far F runs ahead of B
    lag, count = {"F": 0, "B": lead, "W": lead + stage}, microbatches * chunks
    ticks = ((kind, tick - lag[kind]) for tick in range(count + lag["W"]) for kind in kinds)
    return [nth(kind, n) for kind, n in ticks if 0 <= n < count]


def prerequisite(op: Op, last_chunk: int) -> Op | None:
    if op.kind == "F":
        return op._replace(chunk=op.chunk - 1) if op.chunk else None
    if op.kind == "B":
        return op._replace(chunk=op.chunk + 1) if op.chunk < last_chunk else op._replace(kind="F")
    return op._replace(kind="B")


def duration(op: Op, kinds: str) -> int:
    return 2 if op.kind == "B" and "W" not in kinds else 1  # then B includes the work of W


def simulate(stages: int, chunks: int, microbatches: int, kinds: str) -> dict[Op, int]:
    """The time at which each operation ends, if transfers take none."""
    queues = [order(stage, stages, chunks, microbatches, kinds)[::-1] for stage in range(stages)]
    clocks = [0] * stages
    ends: dict[Op, int] = {}
    while any(queues):
        done = len(ends)
        for stage, queue in enumerate(queues):
            while queue and ((before := prerequisite(queue[-1], stages * chunks - 1)) is None or before in ends):
                op = queue.pop()
                ends[op] = clocks[stage] = max(clocks[stage], ends[before] if before else 0) + duration(op, kinds)
        assert len(ends) > done, "the stages wait for each other"
    return ends


@cache
def program(stage: int, stages: int, chunks: int, microbatches: int, kinds: str) -> list[Op | Transfer]:
    """One stage's operations, with its sends and receives.

    All stages sort by the same simulated clock. Both ends of a link then meet its transfers in one order, and
    nothing waits for anything later than itself, so there is no deadlock even if every transfer blocks.
    """
    ends = simulate(stages, chunks, microbatches, kinds)
    timed: list[tuple[int, int, Op | Transfer]] = []
    for op, end in ends.items():
        if op.chunk % stages == stage:
            timed.append((end, 0, op))
        before = prerequisite(op, stages * chunks - 1)
        if before and before.chunk != op.chunk and stage in (before.chunk % stages, op.chunk % stages):
            timed.append((ends[before], 1, Transfer(before, op)))
    return [entry for _, _, entry in sorted(timed)]


def balance(costs: Sequence[float], chunks: int) -> list[int]:
    """How many consecutive layers to give each chunk, so that the costliest chunk costs least."""
    total = [0.0, *accumulate(costs)]

    @cache
    def best(start: int, chunks: int) -> tuple[float, float, tuple[int, ...]]:  # worst cost, unevenness, sizes
        if chunks == 1:
            cost = total[-1] - total[start]
            return cost, cost**2, (len(costs) - start,)
        options = []
        for stop in range(start + 1, len(costs) - chunks + 2):
            cost, (worst, squares, sizes) = total[stop] - total[start], best(stop, chunks - 1)
            options.append((max(cost, worst), cost**2 + squares, (stop - start, *sizes)))
        return min(options)

    return list(best(0, chunks)[2])
