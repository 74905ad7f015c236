"""What the kernels of the contract schedule need beyond `language`."""

from kdsl.runtime.products.packed import *  # noqa: F403
from kdsl.runtime.products.tiles import *  # noqa: F403
from kdsl.runtime.products.walk import *  # noqa: F403
