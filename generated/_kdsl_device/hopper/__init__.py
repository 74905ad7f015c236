"""What Hopper's warp-specialised kernels need beyond Triton's Gluon dialect."""

from ..._kdsl_device.hopper.backward import *
from ..._kdsl_device.hopper.gemm import *
from ..._kdsl_device.hopper.gemm_tiles import *
from ..._kdsl_device.hopper.handoff import *
from ..._kdsl_device.hopper.mma import *
from ..._kdsl_device.hopper.permuted_terms import *
from ..._kdsl_device.hopper.random import *
from ..._kdsl_device.hopper.ring import *
from ..._kdsl_device.hopper.row_tiles import *
from ..._kdsl_device.hopper.scan import *
from ..._kdsl_device.hopper.softmax import *
from ..._kdsl_device.hopper.steps import *
from ..._kdsl_device.hopper.tf32 import *
from ..._kdsl_device.hopper.widening import *
from ..._kdsl_device.hopper.work_queue import *
