"""The kernels behind :mod:`lbd`. Only :mod:`lbd_kernels.reference` is public.

This is the op table: all that ``lbd`` may use. It changes freely between releases.
"""

from lbd_kernels import _torch as torch_private
from lbd_kernels._attention.prepare import attention
from lbd_kernels._backends.choice import backend_name, choose_backend, host_kernel
from lbd_kernels._backends.survey import check_backends
from lbd_kernels._dropout.call import Call as DropoutCall
from lbd_kernels._dropout.form import PICK_LEVELS, Fused
from lbd_kernels._dropout.linear import redrawing_linear
from lbd_kernels._dropout.prepare import prepare as prepare_dropout
from lbd_kernels._dropout.tokens import Recipient, attach_gap, is_token
from lbd_kernels._gate import check_input
from lbd_kernels._layout import Layout
from lbd_kernels._noise import Key, is_capturing, key_fingerprint, key_tensor, one_cpu_key, rank
from lbd_kernels._variational.form import KL_CONSTANTS, Constants, KlForm, SampleForm
from lbd_kernels._variational.kl import variational_kl
from lbd_kernels._variational.linear import variational_linear
from lbd_kernels._variational.norms import group_norms
from lbd_kernels._variational.sampling import sample
