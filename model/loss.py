"""The head: the last norm, the logits and the weighted cross-entropy, with their gradients in the same pass.

The logits, [T, V], can be larger than all other activations together. So they are made a few rows at a time, turned
into their own gradient, weight * (softmax - one_hot), and dropped. Under TP each rank has some of the vocabulary,
and the ranks exchange just two numbers per token: their log-sum-exp, and the label's logit if they have it.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from model.batch import MicroBatch
from model.embedding import ROW_MULTIPLE
from model.norm import Norm
from model.runtime import Runtime
from model.settings import ModelSettings
from parallel.collectives import Group
from parallel.spec import Spec, constant
from precision.matmul import accumulate, accumulate_bias, matmul
from precision.policy import widen

LOGITS_AT_ONCE = {"cuda": 2**29, "cpu": 2**26}
PLAIN_COST = 8  # `cross_entropy` needs so many times the memory of its kernel, and so gets fewer


class Head(nn.Module):
    def __init__(self, settings: ModelSettings, weight: nn.Parameter, runtime: Runtime) -> None:
        super().__init__()
        tp, self.kernels = runtime.tp, runtime.kernels
        self.norm, self.weight, self.tp = Norm(settings, runtime), weight, tp
        self.cross_entropy = self.kernels.cross_entropy if self.kernels else cross_entropy
        bias = Spec((settings.vocabulary,), constant(0), tp.group, 0, multiple=ROW_MULTIPLE)
        self.bias = bias.parameter() if settings.add_bias_output else None
        self.first_row = tp.group.rank * len(weight)
        self.real_rows = settings.vocabulary - self.first_row  # rows past these are padding

    def forward(self, batch: MicroBatch, x: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return the sum of weight * cross-entropy and, given a scale, that multiple of its gradient for x."""
        labels, weights = batch.labels.flatten(), batch.loss_weights.flatten()  # [T]
        if scale is None:
            losses, dx = self.losses(x, labels), None
        else:
            losses, dx = self.losses_and_gradient(x, labels, weights.to(scale.dtype) * scale)
        return (weights * losses).where(weights != 0, 0).sum(), dx  # 0 * inf must not count

    @torch.no_grad()
    def losses(self, x: Tensor, labels: Tensor) -> Tensor:  # [T]
        n = self.tp.spread(self.norm(x)[1]).wait()  # [T, d]
        return torch.cat([self._chunk(*rows)[0] for rows in self._split(n, labels)])

    def losses_and_gradient(self, x: Tensor, labels: Tensor, weights: Tensor) -> tuple[Tensor, Tensor | None]:
        x = x.detach().requires_grad_()
        _, normed = self.norm(x)
        with torch.no_grad():
            n = self.tp.spread(normed.detach()).wait()
            losses, dn = zip(*(self._chunk(*rows) for rows in self._split(n, labels, weights)))
        normed.backward(self.tp.collect(torch.cat(dn)).wait())
        return torch.cat(losses), x.grad

    def logits(self, x: Tensor) -> Tensor:
        """All of them at once, [T, V]. For a few tokens."""
        mine = matmul(self.tp.spread(self.norm(x)[1]).wait(), self.weight.T, self.bias)
        return self.tp.group.all_gather(mine.T).wait()[: self.first_row + self.real_rows].T

    def _split(self, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
        at_once = LOGITS_AT_ONCE[self.weight.device.type] // (1 if self.kernels else PLAIN_COST)
        tokens = len(tensors[0])
        count = math.ceil(tokens * len(self.weight) / at_once)
        return zip(*(x.split(8 * math.ceil(tokens / count / 8)) for x in tensors))

    def _chunk(self, n: Tensor, labels: Tensor, weights: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """Some tokens' cross-entropy and, given weights, this rank's summand of the gradient for n."""
        logits = matmul(n, self.weight.T, self.bias)  # [rows, V/tp]
        losses = self.cross_entropy(logits, labels - self.first_row, weights, self.real_rows, self.tp.group)
        if weights is None:
            return losses, None
        d_logits = logits  # they were overwritten
        accumulate(self.weight, d_logits, n)
        accumulate_bias(self.bias, d_logits)
        return losses, matmul(d_logits, self.weight)


def cross_entropy(logits: Tensor, labels: Tensor, weights: Tensor | None, real_rows: int, tp: Group) -> Tensor:
    """Each token's loss, [rows]. Given weights, it overwrites the logits with the gradient of the weighted sum."""
    columns = torch.arange(logits.size(1), device=logits.device)
    wide = widen(logits).masked_fill(columns >= real_rows, -1e30)  # finite: a rank may hold only padding
    is_label = columns == labels[:, None]
    lse, picked = join_ranks(torch.stack([wide.logsumexp(1), wide.where(is_label, 0).sum(1)]), tp)
    if weights is not None:
        error, weights = (wide - lse[:, None]).exp_() - is_label.to(wide.dtype), weights[:, None].to(wide.dtype)
        logits.copy_((weights * error).where(weights != 0, 0))
    return lse - picked


def join_ranks(mine: Tensor, tp: Group) -> tuple[Tensor, Tensor]:
    """From each rank's log-sum-exp and label's logit (or 0), [2, rows], to those of the whole vocabulary."""
    sums, picked = tp.all_gather(mine[None]).wait().unbind(1)  # [tp, rows] twice
    return sums.logsumexp(0), picked.sum(0)
