"""A float that changes with each call does not compile a graph again."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

SPECS = """
kernel step(inout w: f32[N], g: f32[N], lr: f32, decay: f32 = 0.5):
    w[n] = w[n] * (1 - lr * decay) - lr * g[n]

kernel times(x: f32[N], by: f32, shift: f32?) -> (y: f32[N]):
    y[n] = x[n] * by + (shift ?? 0)

kernel times_backward(dy: f32[N], by: f32) -> (dx: f32[N]):
    dx[n] = dy[n] * by

grad times(dy) -> (x) = times_backward(dy, by)
"""


@pytest.mark.parametrize(
    ("backend", "dynamic"), [("eager", None), ("aot_eager", None), ("aot_eager", True), ("inductor", None)]
)
def test_a_learning_rate(build, device, backend, dynamic):
    def function(w, x, lr):
        module.step(w, x.detach(), lr)
        module.times(w, lr, y=copy)
        return module.times(x, lr, shift=2.0)

    torch._dynamo.reset()
    module, counter = build(SPECS).module, CompileCounterWithBackend(backend)
    compiled = torch.compile(function, backend=counter, fullgraph=True, dynamic=dynamic)
    w, copy, counts = torch.ones(5, device=device), torch.ones(5, device=device), []
    for lr in (0.5, 0.25, 0.3, 0.0, 1.0, -1e-3):
        x, before = torch.arange(5.0, device=device, requires_grad=True), w.clone()
        (y := compiled(w, x, lr)).backward(torch.ones_like(x))
        wanted = before * (1 - lr / 2) - lr * x, x * lr + 2, torch.full_like(x, lr), w * lr
        torch.testing.assert_close((w, y, x.grad, copy), wanted)
        counts.append(counter.frame_count)
    assert counts[-1] == counts[0 if dynamic else 1]
