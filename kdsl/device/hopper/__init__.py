"""What Hopper's warp-specialised kernels need beyond Triton's Gluon dialect."""

from kdsl.device.hopper.backward import *  # noqa: F403
from kdsl.device.hopper.gemm import *  # noqa: F403
from kdsl.device.hopper.gemm_tiles import *  # noqa: F403
from kdsl.device.hopper.handoff import *  # noqa: F403
from kdsl.device.hopper.mma import *  # noqa: F403
from kdsl.device.hopper.permuted_terms import *  # noqa: F403
from kdsl.device.hopper.random import *  # noqa: F403
from kdsl.device.hopper.ring import *  # noqa: F403
from kdsl.device.hopper.row_tiles import *  # noqa: F403
from kdsl.device.hopper.scan import *  # noqa: F403
from kdsl.device.hopper.softmax import *  # noqa: F403
from kdsl.device.hopper.steps import *  # noqa: F403
from kdsl.device.hopper.tf32 import *  # noqa: F403
from kdsl.device.hopper.widening import *  # noqa: F403
from kdsl.device.hopper.work_queue import *  # noqa: F403
