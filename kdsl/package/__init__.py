"""Plans to a package of Triton kernels."""

from kdsl.package.folder import write_package
from kdsl.package.manifest import MANIFEST, read_manifest
from kdsl.package.package import Package, render_package

__all__ = ["MANIFEST", "Package", "read_manifest", "render_package", "write_package"]
