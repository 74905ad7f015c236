"""What generated kernels need beyond `triton.language`, mostly where its meaning is not the spec's."""

from kdsl.device.language.arithmetic import *  # noqa: F403
from kdsl.device.language.attention import *  # noqa: F403
from kdsl.device.language.byte_pairs import *  # noqa: F403
from kdsl.device.language.chunks import *  # noqa: F403
from kdsl.device.language.dialects import *  # noqa: F403
from kdsl.device.language.dots import *  # noqa: F403
from kdsl.device.language.gemm import *  # noqa: F403
from kdsl.device.language.memory import *  # noqa: F403
from kdsl.device.language.packed import *  # noqa: F403
from kdsl.device.language.random import *  # noqa: F403
from kdsl.device.language.reducers import *  # noqa: F403
from kdsl.device.language.scan import *  # noqa: F403
from kdsl.device.language.select import *  # noqa: F403
