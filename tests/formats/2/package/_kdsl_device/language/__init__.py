"""What generated kernels need beyond `triton.language`, mostly where its meaning is not the spec's."""

from ..._kdsl_device.language.gemm import *
from ..._kdsl_device.language.memory import *
