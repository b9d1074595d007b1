"""The executor: it walks a stage's list of operations (parallel/schedule.py). No pipeline is the one-stage case.

It runs the blocks one by one, forward and backward (parallel/tape.py). So what happens between them stands here in
plain sight, not in hooks: fetching weights, sending gradients off, recomputing.

Cost per micro-batch: the residual stream, B * (L/cp) * d values (over tp with sequence parallelism), crosses each
of the pp*v - 1 boundaries between chunks once forward and once backward.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, takewhile, zip_longest
from typing import Protocol

import torch
from torch import Tensor, nn

from parallel.collectives import Group, Pending
from parallel.data import ParameterStore
from parallel.schedule import Op, Transfer, program
from parallel.tape import Deferred, Record, Stream, Tape

PutOff = list[tuple[nn.Module, Deferred]]


class MicroBatch(Protocol):
    deferred: Deferred | None  # where blocks leave their weight gradients; None: they compute them at once

    def empty_stream(self) -> Tensor: ...


@dataclass
class Kept:
    """A segment, and what its forward pass leaves: its tape, or the input from which to redo that, or neither."""

    blocks: list[nn.Module]
    tape: Tape | None = None
    input: Stream | None = None


@dataclass
class Mail:
    """What a stage's operations have made, until it is sent, and what is on its way to them."""

    group: Group
    outbox: dict[Op, Stream] = field(default_factory=dict)
    inbox: dict[Op, list[Pending]] = field(default_factory=dict)
    sending: Pending | None = None

    def transfer(self, op: Transfer, batch: MicroBatch) -> None:
        source, target = op.source.chunk % self.group.size, op.target.chunk % self.group.size
        if source == self.group.rank:
            self.flush()
            self.sending = self.group.send(self.outbox.pop(op.source)[0], target)
        else:
            self.inbox[op.target] = [self.group.receive(batch.empty_stream(), source)]

    def take(self, op: Op) -> Stream:
        return [pending.wait() for pending in self.inbox.pop(op, [])]

    def flush(self) -> None:
        if self.sending:
            self.sending.wait()


@dataclass
class Pipeline:
    # This stage's chunks by number, each a list of segments of blocks: block(batch, *stream) -> stream.
    # A segment is the unit of recompute.
    chunks: dict[int, list[list[nn.Module]]]
    head: nn.Module | None  # on the last stage: head(batch, x, scale) -> the loss and, given a scale, x's gradient
    store: ParameterStore
    group: Group
    recompute: bool = False
    split_backward: bool = False
    keep_every: int = 1  # recompute keeps the input of every so many segments, and finds the others again

    def __post_init__(self) -> None:
        # Frozen blocks at the very start need no backward pass.
        blocks = chain.from_iterable(self.chunks.get(0, []))
        self.inert = set(takewhile(lambda block: not any(p.requires_grad for p in block.parameters()), blocks))

    def run(self, batches: Sequence[MicroBatch], scale: Tensor | None = None) -> Tensor:
        """Return the micro-batches' summed loss (0 before the last stage), and add up `scale` times its gradient."""
        stage, stages, training = self.group.rank, self.group.size, scale is not None
        kinds = "FBW" if self.split_backward else "FB"
        loss = torch.zeros((), dtype=torch.float64, device=self.store.grid.device)
        mail = Mail(self.group)
        kept: dict[tuple[int, int], list[Kept]] = {}  # from F for B
        put_off: dict[tuple[int, int], PutOff] = {}  # from B for W

        for op in program(stage, stages, len(self.chunks), len(batches), kinds if training else "F"):
            if isinstance(op, Transfer):
                mail.transfer(op, batches[op.target.microbatch])
                continue
            batch, key, last = batches[op.microbatch], (op.microbatch, op.chunk), op.microbatch == len(batches) - 1
            if op.kind == "F":
                mail.outbox[op], kept[key] = self._forward(op.chunk, batch, mail.take(op), training)
                if self.head and op.chunk == max(self.chunks):
                    share, grads = self._head(self.head, batch, mail.outbox.pop(op)[0], scale, last)
                    loss += share
                    mail.inbox[op._replace(kind="B")] = [Pending(grad) for grad in grads]  # here, F turns into B
            elif op.kind == "B":
                mail.outbox[op], put_off[key] = self._backward(op.chunk, batch, mail.take(op), kept.pop(key), last)
            else:
                self._weight_grads(put_off.pop(key), last)
        mail.flush()
        return loss

    def _forward(self, chunk: int, batch: MicroBatch, stream: Stream, training: bool) -> tuple[Stream, list[Kept]]:
        kept = [Kept(blocks) for blocks in self.chunks[chunk]]
        head = self.head if chunk == max(self.chunks) else None
        for index, (segment, following) in enumerate(zip_longest(kept, kept[1:])):
            final = head and not following  # it is about to go backward, so recomputing it would save nothing
            if training and (final or not self.recompute):
                segment.tape = {}
            elif training and index % self.keep_every == 0:
                segment.input = stream
            stream = self._run_segment(segment, batch, stream, then=following.blocks[0] if following else head)
        return stream, kept

    def _run_segment(self, segment: Kept, batch: MicroBatch, stream: Stream, then: nn.Module | None) -> Stream:
        for block in self.store.visit(segment.blocks, then):
            if segment.tape is None or block in self.inert:
                with torch.no_grad():
                    stream = block(batch, *stream)
            else:
                record = segment.tape[block] = Record()
                batch.deferred = record.deferred if self.split_backward else None
                stream = record.forward(block, batch, stream)
        return stream

    def _head(
        self, head: nn.Module, batch: MicroBatch, x: Tensor, scale: Tensor | None, last: bool
    ) -> tuple[Tensor, Stream]:
        """The head goes forward and backward in one go, so that its logits are never kept."""
        if scale is not None:
            self.store.open_grads(head)
        ((loss, dx),) = [block(batch, x, scale) for block in self.store.visit([head])]
        if scale is None:
            return loss, []
        self.store.reduce(head, last)
        return loss, [dx]

    def _backward(
        self, chunk: int, batch: MicroBatch, grads: Stream, kept: list[Kept], last: bool
    ) -> tuple[Stream, PutOff]:
        """Return the gradient of the chunk's input, and the weight gradients that were put off."""
        put_off: PutOff = []
        while kept and kept[-1].blocks[-1] not in self.inert:
            if kept[-1].tape is None:
                self._recompute(self._to_redo(kept), batch)
            tape = kept.pop().tape or {}
            then = next((segment.blocks[0] for segment in self._to_redo(kept)), None)
            for block in self.store.visit(list(reversed(tape)), then):
                record = tape.pop(block)
                if self.split_backward:
                    grads = record.backward(grads)
                    put_off.append((block, record.deferred))
                else:
                    self.store.open_grads(block)
                    grads = record.backward(grads)
                    self.store.reduce(block, last)
        return grads if chunk else [], put_off  # no stage waits for chunk 0's, so it would pile up

    def _to_redo(self, kept: list[Kept]) -> list[Kept]:
        """The segments that must go forward again before the last can go backward: all since an input was kept."""
        if not kept or kept[-1].tape is not None or kept[-1].blocks[-1] in self.inert:
            return []
        return kept[max(index for index, segment in enumerate(kept) if segment.input is not None) :]

    def _recompute(self, segments: list[Kept], batch: MicroBatch) -> None:
        """Give the last segment a tape, and the others their inputs."""
        stream, segments[-1].tape = segments[0].input or [], {}
        for segment, following in zip_longest(segments, segments[1:]):
            segment.input = stream
            then = following.blocks[0] if following else segment.blocks[-1]  # where the backward pass will start
            stream = self._run_segment(segment, batch, stream, then)

    def _weight_grads(self, put_off: PutOff, last: bool) -> None:
        for block, deferred in put_off:
            self.store.open_grads(block)
            while deferred:
                deferred.pop()()
            self.store.reduce(block, last)
