"""Names, sizes, types, axes and the legality of writes: a syntax tree to a typed kernel."""

from kdsl.semantics.kernel import Case, Kernel
from kdsl.semantics.program import Program, load_files, load_text

__all__ = ["Case", "Kernel", "Program", "load_files", "load_text"]
