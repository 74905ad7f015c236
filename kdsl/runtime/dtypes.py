"""The language's element types in PyTorch and in Triton."""

import torch
import triton.language as tl

_TYPES = {
    "f32": (torch.float32, tl.float32),
    "f16": (torch.float16, tl.float16),
    "bf16": (torch.bfloat16, tl.bfloat16),
    "e4m3": (torch.float8_e4m3fn, tl.float8e4nv),
    "e5m2": (torch.float8_e5m2, tl.float8e5),
    "e4m3fnuz": (torch.float8_e4m3fnuz, tl.float8e4b8),
    "e5m2fnuz": (torch.float8_e5m2fnuz, tl.float8e5b16),
    "i8": (torch.int8, tl.int8),
    "u8": (torch.uint8, tl.uint8),
    "i16": (torch.int16, tl.int16),
    "u16": (torch.uint16, tl.uint16),
    "i32": (torch.int32, tl.int32),
    "u32": (torch.uint32, tl.uint32),
    "i64": (torch.int64, tl.int64),
    "bool": (torch.bool, tl.int1),
}
TORCH_TYPES = {name: pair[0] for name, pair in _TYPES.items()}
TRITON_TYPES = {name: pair[1] for name, pair in _TYPES.items()}
TYPE_NAMES = {dtype: name for name, dtype in TORCH_TYPES.items()}
