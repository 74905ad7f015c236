"""Plans to a package of Triton kernels."""

from kdsl.emit.folder import read_manifest, write_package
from kdsl.emit.package import MANIFEST, Package, render_package

__all__ = ["MANIFEST", "Package", "read_manifest", "render_package", "write_package"]
