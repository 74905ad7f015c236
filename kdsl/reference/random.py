"""`uniform`, as docs/language.md defines it. Every word of 32 bits is held in an i64."""

from collections.abc import Sequence

import torch
from torch import Tensor

_WORD = 2**32 - 1
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_ROUNDS = 10
_UNUSED_COUNTER, _UNUSED_KEY = -(2**31), -(2**63)
_EXCESS_FACTOR = 0x9E3779B97F4A7C15 - 2**64


def uniform(*arguments: Tensor) -> Tensor:
    *leading, last = arguments
    key, *others = leading or [last.new_tensor(_UNUSED_KEY)]
    counter = [last >> 2, *reversed(others)]
    excess = last.new_zeros(())
    for each in counter:
        excess = (excess + ((each + 2**31) >> 32)) * _EXCESS_FACTOR
    counter += [last.new_tensor(_UNUSED_COUNTER)] * (4 - len(counter))
    words = philox([each & _WORD for each in counter], _halves(key + excess)[::-1])
    word = sum(torch.where((last & 3) == at, each, 0) for at, each in enumerate(words))
    return (torch.as_tensor(word >> 9).double() + 0.5) * 2.0**-23


def philox(counter: Sequence[Tensor], key: Sequence[Tensor]) -> list[Tensor]:
    """Philox4x32-10."""
    a, b, c, d = counter
    for round in range(_ROUNDS):
        first_key, second_key = ((each + round * step) & _WORD for each, step in zip(key, _KEY_STEPS, strict=True))
        (a_high, a_low), (c_high, c_low) = _halves(a * _MULTIPLIERS[0]), _halves(c * _MULTIPLIERS[1])
        a, b, c, d = c_high ^ b ^ first_key, c_low, a_high ^ d ^ second_key, a_low
    return [a, b, c, d]


def _halves(bits: Tensor) -> tuple[Tensor, Tensor]:
    """The high word, and the low."""
    return (bits >> 32) & _WORD, bits & _WORD
