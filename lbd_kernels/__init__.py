"""The kernels behind :mod:`lbd`. Only :mod:`lbd_kernels.reference` is public.

This is the op table: all that ``lbd`` may use. It changes freely between releases.
"""

from lbd_kernels._ops.add_norm.form import Norm
from lbd_kernels._ops.add_norm.prepare import add_norm
from lbd_kernels._ops.attention.prepare import attention, fused_attention
from lbd_kernels._ops.attention.stock import through_torch
from lbd_kernels._ops.dropout.call import Call as DropoutCall
from lbd_kernels._ops.dropout.form import PICK_LEVELS, Fused
from lbd_kernels._ops.dropout.linear import redrawing_linear
from lbd_kernels._ops.dropout.plan import backend_name
from lbd_kernels._ops.dropout.prepare import prepare as prepare_dropout
from lbd_kernels._ops.dropout.stock import (
    is_left_to_torch,
    stock_dropout,
    torch_drops,
    torch_drops_examples,
    without_noise,
)
from lbd_kernels._ops.dropout.tokens import Recipient, attach_gap, is_token
from lbd_kernels._ops.lora.autograd import Adapter as LoraAdapter
from lbd_kernels._ops.lora.prepare import is_left_to_torch as lora_is_left_to_torch
from lbd_kernels._ops.lora.prepare import prepare as prepare_lora
from lbd_kernels._ops.variational.form import KL_CONSTANTS, Constants, KlForm, SampleForm
from lbd_kernels._ops.variational.kernels import KL, SAMPLE
from lbd_kernels._ops.variational.kl import variational_kl
from lbd_kernels._ops.variational.linear import variational_linear
from lbd_kernels._ops.variational.norms import group_norms
from lbd_kernels._ops.variational.sampling import sample
from lbd_kernels._runtime import torch_private
from lbd_kernels._runtime.choice import choose_backend, chosen_backend, host_kernel
from lbd_kernels._runtime.gate import check_input
from lbd_kernels._runtime.keys import (
    Key,
    is_capturing,
    key_fingerprint,
    key_tensor,
    one_cpu_key,
    rank,
)
from lbd_kernels._runtime.layout import Layout
from lbd_kernels._runtime.race import TORCH, watch_races
from lbd_kernels._runtime.routes import is_accelerated
from lbd_kernels._runtime.survey import check_backends, check_races
