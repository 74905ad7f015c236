"""What the kernels of the contract schedule need beyond `language`."""

from ..._kdsl_device.products.tiles import *
from ..._kdsl_device.products.walk import *
