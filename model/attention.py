"""The attention mixer. TP gives each rank whole key/value heads, with the query heads that read them."""

from functools import partial

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from model.batch import MicroBatch
from model.causal import causal_attention
from model.linear import ColumnLinear, RowLinear
from model.rotary import Rotary, rotate
from model.settings import ModelSettings
from parallel.collectives import Group
from parallel.context import balanced_attention
from parallel.tensor import TensorParallel
from precision.fused import fused


class Attention(nn.Module):
    def __init__(
        self, settings: ModelSettings, layer: int, rotary: Rotary | None, tp: TensorParallel, cp: Group, recompute: bool
    ) -> None:
        super().__init__()
        s, d = settings, settings.hidden_size
        self.rotary, self.cp, self.recompute = rotary, cp, recompute
        self.dropout, self.site = s.attention_dropout, ("attention", layer, tp.group.rank)
        # The rows of qkv go group by group: its query heads, its key head, its value head.
        self.layout = (s.kv_heads // tp.group.size, s.num_attention_heads // s.kv_heads + 2, s.head_size)
        self.qkv = ColumnLinear(d, d + 2 * s.kv_heads * s.head_size, s.input_std, tp, bias=s.add_bias_linear)
        self.out = RowLinear(d, d, s.output_std, tp, bias=s.add_bias_linear or s.add_attn_proj_bias)

    def forward(self, batch: MicroBatch, x: Tensor) -> Tensor:
        qkv = self.qkv(x, batch.deferred).view(*batch.tokens.shape, *self.layout)  # [B, L, groups/tp, A/groups + 2, e]
        if self.rotary:
            q, k, v = _split_and_rotate(qkv, self.rotary(batch.offset, qkv.size(1), qkv))
        else:
            q, k, v = _split(qkv)
        if batch.cache:
            y = causal_attention(q, *batch.cache.extend(self, k, v), batch.offset)
        elif self.recompute and q.requires_grad:
            y = checkpoint(self._core, batch, q, k, v, use_reentrant=False, preserve_rng_state=False)
        else:
            y = self._core(batch, q, k, v)  # [B, L, A/tp, e]
        return self.out(y.reshape(batch.tokens.numel(), -1), batch.deferred)

    def _core(self, batch: MicroBatch, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        attend = partial(causal_attention, documents=batch.documents, dropout=batch.dropout(self.dropout, *self.site))
        return balanced_attention(attend, q, k, v, self.cp)


def _split(qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = qkv.split([qkv.size(3) - 2, 1, 1], 3)
    return q.flatten(2, 3), k.squeeze(3), v.squeeze(3)  # [B, L, A/tp, e], and [B, L, groups/tp, e] twice


@fused
def _split_and_rotate(qkv: Tensor, table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = _split(qkv)
    return rotate(q, table), rotate(k, table), v.contiguous()  # a view would keep all of qkv alive
