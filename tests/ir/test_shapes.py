"""Loop shapes that no schedule builds yet, built by hand, run in the interpreter and compiled."""

import runpy

import pytest
import torch

from kdsl.codegen.printer import print_functions
from kdsl.codegen.wrapping import wrap
from kdsl.ir import ops
from kdsl.ir.builder import Builder
from kdsl.ir.statements import Store
from kdsl.ir.values import F32, ONE, POINTER, Type, lift
from kdsl.runtime.internals import interpreter
from kdsl.runtime.internals.compiler import Pointer, Request, compile_request
from tests.ir.functions import compiled, lanes, parameter, store
from tests.targets import nvidia_target

Q, K, V, OUT, EXTRA = (parameter(name, "size", POINTER) for name in ("q", "k", "v", "out", "extra"))
ROWS, COLUMNS, SIDE = lanes(16, 0, 2), lanes(16, 1, 2), lift(16)
KEYS = 40  # two tiles and a half


@pytest.fixture
def run(tmp_path):
    def run(builder, **tensors):
        function, path = compiled(builder), tmp_path / "kernel.py"
        path.write_text("\n".join(["from kdsl.device.prelude import *", *map(wrap, print_functions(function))]))
        passed = [tensors[each.name] for each in function.parameters]
        pointers = tuple(Pointer(each.dtype, True) for each in passed)
        request = Request(runpy.run_path(str(path))["f"], pointers, 4, False, False)
        interpreter.launcher(request)(0, tuple(each.data_ptr() for each in passed), (1, (), ()))
        compile_request(request, nvidia_target(90))

    return run


def random(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def tile(name, pointer, rows=ROWS, columns=COLUMNS, width=16, count=KEYS):
    mask = (rows < count) & (columns < width)
    return ops.named(name, ops.load(pointer + rows * width + columns, mask, F32, other=0.0))


def dot(a, b, acc=None):
    return ops.dot(a, b, acc and lift(acc), F32, input_precision="ieee")


def test_a_store_inside_an_attention_loop(run):
    builder = Builder()
    acc = builder.variable("acc", ops.full((SIDE, SIDE), 0, F32))
    row_sum = builder.variable("row_sum", ops.full((SIDE,), 0, F32))
    with builder.loop("start", 0, KEYS, 16, carries=[acc, row_sum]) as start:
        score = builder.define("score", dot(tile("queries", Q), ops.transposed(tile("keys", K, start + ROWS))))
        builder.add(Store(EXTRA + ROWS * KEYS + start + COLUMNS, score, start + COLUMNS < KEYS))
        p = builder.let("p", ops.where(start + COLUMNS < KEYS, ops.elementwise("tl.exp", score * 0.25), 0.0))
        builder.assign(row_sum, row_sum + ops.reduce("tl.sum", p, 1))
        builder.assign(acc, dot(p, tile("values", V, start + ROWS), acc))
    store(builder, ops.apply("/", acc, ops.expand(row_sum.value, 0)), OUT + ROWS * 16 + COLUMNS)

    q, k, v, out, scores = random((16, 16), (KEYS, 16), (KEYS, 16), (16, 16), (16, KEYS))
    run(builder, q=q, k=k, v=v, out=out, extra=scores)
    torch.testing.assert_close(scores, q @ k.T)
    torch.testing.assert_close(out, torch.softmax(q @ k.T / 4, 1) @ v)


def test_a_matrix_carried_into_a_dot(run):
    """Linear attention by chunks: each chunk's queries meet the state that the earlier ones left."""
    builder = Builder()
    state = builder.variable("state", ops.full((SIDE, SIDE), 0, F32))
    with builder.loop("start", 0, KEYS, 16, carries=[state]) as start:
        rows = start + ROWS
        builder.add(Store(OUT + rows * 16 + COLUMNS, dot(tile("queries", Q, rows), state.value), rows < KEYS))
        builder.assign(state, dot(ops.transposed(tile("keys", K, rows)), tile("values", V, rows), state * 0.5))

    q, k, v, out = random(*[(KEYS, 16)] * 4)
    run(builder, q=q, k=k, v=v, out=out)
    first = k[:16].T @ v[:16]
    expected = [torch.zeros(16, 16), q[16:32] @ first, q[32:] @ (first / 2 + k[16:32].T @ v[16:32])]
    torch.testing.assert_close(out, torch.cat(expected), atol=1e-4, rtol=1e-4)


def test_a_tile_made_of_two_widths(run):
    """45 features as 32 and 16, both where a dot sums over them and where they are its columns."""
    builder, parts = Builder(), [lanes(32, 1, 2), lanes(16, 1, 2) + 32]
    score = builder.variable("score", ops.full((SIDE, SIDE), 0, F32))
    for part in parts:
        keys = ops.transposed(tile("keys", K, ROWS, part, 45))
        builder.assign(score, dot(tile("queries", Q, ROWS, part, 45), keys, score))
    for part in parts:
        builder.add(Store(OUT + ROWS * 45 + part, dot(score.value, tile("values", V, ROWS, part, 45)), part < 45))

    q, k, v, out = random(*[(16, 45)] * 4)
    run(builder, q=q, k=k, v=v, out=out)
    torch.testing.assert_close(out, q @ k.T @ v, atol=1e-4, rtol=1e-4)


def test_a_reducer_with_several_results(run):
    """Each row's sum and sum of squares, both carried, and each tile's two taken in one reduction."""
    builder, row = Builder(), lanes(16)
    carries = [builder.variable(name, ops.full((SIDE,), 0, F32)) for name in ("total", "squares")]
    with builder.loop("start", 0, KEYS, 16, carries=carries) as start:
        x = tile("x", Q, ROWS, start + COLUMNS, KEYS)
        both = ops.call(Type(), "kl.sum_both", x, x * x, 1)
        for carry, part in zip(carries, ops.results(both, [("part", Type(F32, (SIDE, ONE)))] * 2), strict=True):
            builder.assign(carry, carry + ops.reduce("tl.sum", part, 1))
    for carry, pointer in zip(carries, (OUT, EXTRA), strict=True):
        store(builder, carry, pointer + row)

    q, total, squares = random((16, KEYS), (16,), (16,))
    run(builder, q=q, out=total, extra=squares)
    torch.testing.assert_close((total, squares), (q.sum(1), q.square().sum(1)))
