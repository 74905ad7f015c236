"""What generated kernels need beyond `triton.language`, mostly where its meaning is not the spec's."""

from kdsl.runtime.language.arithmetic import *  # noqa: F403
from kdsl.runtime.language.dots import *  # noqa: F403
from kdsl.runtime.language.memory import *  # noqa: F403
from kdsl.runtime.language.reducers import *  # noqa: F403
from kdsl.runtime.language.streams import *  # noqa: F403
