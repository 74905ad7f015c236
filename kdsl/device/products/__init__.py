"""What the kernels of the contract schedule need beyond `language`."""

from kdsl.device.products.packed import *  # noqa: F403
from kdsl.device.products.tiles import *  # noqa: F403
from kdsl.device.products.walk import *  # noqa: F403
