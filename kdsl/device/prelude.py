"""The globals that generated Triton may use. A kernel's module gets the imports that its functions need."""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra import libdevice

from kdsl.device import hopper
from kdsl.device import language as kl
