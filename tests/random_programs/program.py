"""A spec with one call of it: all that it takes to run the same check again."""

import json
from dataclasses import asdict, dataclass, field


@dataclass(frozen=True)
class Program:
    text: str
    meant_for: str  # a schedule
    values: dict  # every size, type and option, and some scalars
    given: list  # the optional arguments that are present
    layouts: dict  # of the tensors that are not contiguous
    wide: bool = False  # addresses take 64 bits
    seed: int = 0  # of the inputs and the configurations
    crosses: bool = False  # one size is moved next to a threshold in the kernel's formulas, on a side that `seed` picks
    poison: list = field(default_factory=list)  # inputs that get NaN and infinity in a few elements that are read
    spoils: bool = False  # in the interpreter, one entry of an index tensor is changed, most often to a wrong one

    def saved(self, fault=""):
        """A spec that builds as it is, with the rest in comments."""
        call = {name: value for name, value in asdict(self).items() if name != "text"}
        return f"# {json.dumps(call)}\n{self.text}" + "".join(f"# {line}\n" for line in fault.splitlines())

    @staticmethod
    def read(saved):
        call, _, rest = saved.partition("\n")
        text = "".join(line for line in rest.splitlines(keepends=True) if not line.startswith("#"))
        return Program(text, **json.loads(call.removeprefix("#")))
