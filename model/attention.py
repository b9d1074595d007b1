"""The attention mixer. TP gives each rank whole key/value heads, with the query heads that read them."""

from functools import partial

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from model.batch import MicroBatch
from model.causal import causal_attention
from model.linear import ColumnLinear, RowLinear
from model.rotary import Rotary, split_heads
from model.runtime import Runtime, half_on_hopper
from model.settings import ModelSettings
from parallel.context import balanced_attention


class Attention(nn.Module):
    def __init__(self, settings: ModelSettings, layer: int, rotary: Rotary | None, runtime: Runtime) -> None:
        super().__init__()
        s, d, tp = settings, settings.hidden_size, runtime.tp
        self.rotary, self.cp, self.kernels = rotary, runtime.cp, runtime.kernels
        self.recompute = runtime.recompute_attention
        self.split_heads = self.kernels.split_heads if self.kernels else split_heads
        self.dropout, self.site = s.attention_dropout, ("attention", layer, tp.group.rank)
        # The rows of qkv go group by group: its query heads, its key head, its value head.
        self.layout = (s.kv_heads // tp.group.size, s.num_attention_heads // s.kv_heads + 2, s.head_size)
        self.qkv = ColumnLinear(d, d + 2 * s.kv_heads * s.head_size, s.input_std, tp, bias=s.add_bias_linear)
        self.out = RowLinear(d, d, s.output_std, tp, bias=s.add_bias_linear or s.add_attn_proj_bias)

    def forward(self, batch: MicroBatch, x: Tensor) -> Tensor:
        qkv = self.qkv(x, batch.deferred).view(*batch.tokens.shape, *self.layout)  # [B, L, groups/tp, A/groups + 2, e]
        if self.recompute and qkv.requires_grad:
            y = checkpoint(self._core, batch, qkv, use_reentrant=False, preserve_rng_state=False)
        else:
            y = self._core(batch, qkv)  # [B, L, A/tp, e]
        return self.out(y.reshape(batch.tokens.numel(), -1), batch.deferred)

    def _core(self, batch: MicroBatch, qkv: Tensor) -> Tensor:
        rate = batch.dropout(self.dropout, *self.site).prepare(qkv.device)
        if rate and self.kernels and self._like_gpt2_on_hopper(batch, qkv):
            return self.kernels.attention_with_dropout(qkv, rate)
        q, k, v = self.split_heads(qkv, self.rotary(batch.offset, qkv.size(1), qkv) if self.rotary else None)
        if batch.cache:
            return causal_attention(q, *batch.cache.extend(self, k, v), batch.offset)
        return balanced_attention(partial(causal_attention, documents=batch.documents, dropout=rate), q, k, v, self.cp)

    def _like_gpt2_on_hopper(self, batch: MicroBatch, qkv: Tensor) -> bool:
        """The one case in which a kernel of ours beats cuDNN's."""
        plain = self.layout[1:] == (3, 64) and not self.rotary and self.cp.size == 1 and batch.documents is None
        return plain and half_on_hopper(qkv)
