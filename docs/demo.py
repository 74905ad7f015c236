"""Runs a generated kernel, and compares it with PyTorch."""

import torch

from kdsl.kernels import rms_norm

device = "cuda" if torch.cuda.is_available() else "cpu"
x, w = torch.randn(37, 4096, device=device), torch.randn(4096, device=device)

got = rms_norm(x, w, eps=1e-6)
wanted = torch.nn.functional.rms_norm(x, (4096,), w, eps=1e-6)

torch.testing.assert_close(got, wanted)
where = torch.cuda.get_device_name() if device == "cuda" else "Triton's interpreter"
print(f"rms_norm on {where} matches PyTorch; the largest difference is {(got - wanted).abs().max():.1e}")
