"""All the kernels, most under the names of the plain functions that they stand in for. Importing this needs Triton.

The work between matmuls is bound by memory, so each kernel reads its inputs once, computes in fp32, and rounds once.
"""

from model.kernels.attention import attention_with_dropout  # model/causal.py, in one case
from model.kernels.gate import gate_gradients, widen_and_gate  # model/mlp.py, in one case
from model.kernels.hyena import finite_operator, modal_operator  # reference.py, beside this file
from model.kernels.loss import cross_entropy  # model/loss.py
from model.kernels.mlp import activate, activate_backward  # model/mlp.py
from model.kernels.norm import add, add_norm  # model/norm.py
from model.kernels.rotary import split_heads  # model/rotary.py
