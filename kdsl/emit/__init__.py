"""Plans to a package of Triton kernels."""

from kdsl.emit.folder import write_package
from kdsl.emit.manifest import MANIFEST, read_manifest
from kdsl.emit.package import Package, render_package

__all__ = ["MANIFEST", "Package", "read_manifest", "render_package", "write_package"]
