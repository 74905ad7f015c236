"""Lays a call's scratch out in one allocation. Tensors that are never needed at the same time share memory."""

from collections.abc import Collection

from kdsl.runtime.launches import Program

_ALIGNMENT = 512  # bytes, as PyTorch's allocator gives


def placed(program: Program, names: Collection[str]) -> tuple[dict[str, int], int]:
    """Each tensor's offset in bytes, and the size of the whole. The first is at 0.

    The longest-lived go lowest. That order does not follow the sizes, so one trace serves most of them.
    """
    lives = {name: _lifetime(program, name) for name in names}
    offsets, ends = dict[str, int](), dict[str, int]()
    for name in sorted(names, key=lambda each: -len(lives[each])):
        layout = program.layouts[name]
        offsets[name] = _top({each: end for each, end in ends.items() if lives[each] & lives[name]}, lives)
        ends[name] = offsets[name] + -(-layout.span * layout.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
    return offsets, _top(ends, lives)


def _lifetime(program: Program, name: str) -> set[int]:
    """The steps from the first that is passed the tensor to the last. Each waits for the one before, even with PDL."""
    uses = [at for at, step in enumerate(program.steps) if name in step.launch.tensors]
    return set(range(uses[0], uses[-1] + 1)) if uses else set()


def _top(ends: dict[str, int], lives: dict[str, set[int]]) -> int:
    """The highest end. A tensor is below each later one that it meets, so few sizes have to be compared."""
    names = list(ends)
    uncovered = (
        name for at, name in enumerate(names) if not any(lives[name] & lives[each] for each in names[at + 1 :])
    )
    return max((ends[name] for name in uncovered), default=0)
