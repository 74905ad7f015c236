"""The rewrite that joins wgmmas, on PTX that is cut down to what it reads."""

import pytest

from kdsl.runtime.internals.wide_wgmma import MARK, with_wide_wgmmas

WIDENS = f"{MARK} %r99\n"


def group(width, sums, *descriptors):
    head = f"wgmma.mma_async.sync.aligned.m64n{width}k16.f32.bf16.bf16"
    steps = "".join(f"{head} {{{sums}}}, {each}, %p1, 1, 1, 0, 0;\n" for each in descriptors)
    return f"wgmma.fence.sync.aligned;\n{steps}wgmma.commit_group.sync.aligned;\n"


def instructions(ptx):
    return [line for line in ptx.splitlines() if line and not line.startswith("//")]


MAIN, REST = group(128, "%r1,%r2", "%rd1, %rd2", "%rd3, %rd4"), group(32, "%r3", "%rd1, %rd5", "%rd3, %rd6")


def test_marked_groups_become_one_after_all_that_defines_their_operands():
    last, between = group(16, "%r4", "%rd1, %rd7", "%rd3, %rd8"), "mov.b32 %r3, 0;\n"
    joined = with_wide_wgmmas(MAIN + WIDENS + between + REST + WIDENS + last)
    assert instructions(joined) == instructions(between + group(176, "%r1,%r2,%r3,%r4", "%rd1, %rd2", "%rd3, %rd4"))


@pytest.mark.parametrize(
    "ptx",
    [
        MAIN + REST,
        MAIN + WIDENS + "mov.b32 %r7, %r2;\n" + REST,  # it would read the sums before their wgmma
        MAIN + WIDENS + group(32, "%r3", "%rd1, %rd5"),
    ],
)
def test_others_are_left_alone(ptx):
    assert with_wide_wgmmas(ptx) == ptx
