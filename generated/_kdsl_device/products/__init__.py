"""What the kernels of the contract schedule need beyond `language`."""

from ..._kdsl_device.products.packed import *
from ..._kdsl_device.products.tiles import *
from ..._kdsl_device.products.walk import *
