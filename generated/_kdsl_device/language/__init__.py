"""What generated kernels need beyond `triton.language`, mostly where its meaning is not the spec's."""

from ..._kdsl_device.language.arithmetic import *
from ..._kdsl_device.language.attention import *
from ..._kdsl_device.language.byte_pairs import *
from ..._kdsl_device.language.chunks import *
from ..._kdsl_device.language.dialects import *
from ..._kdsl_device.language.dots import *
from ..._kdsl_device.language.gemm import *
from ..._kdsl_device.language.memory import *
from ..._kdsl_device.language.packed import *
from ..._kdsl_device.language.random import *
from ..._kdsl_device.language.reducers import *
from ..._kdsl_device.language.scan import *
from ..._kdsl_device.language.select import *
