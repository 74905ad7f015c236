"""`kdsl report`."""

from contextlib import closing
from pathlib import Path

from kdsl.cli.extras import require_extra
from kdsl.cli.outputs import write_output
from kdsl.diagnostics import error, suggest
from kdsl.gradients import with_gradients
from kdsl.package import read_manifest
from kdsl.package.folder import refuse_standalone
from kdsl.report.evidence import gather
from kdsl.report.lines import lines_of
from kdsl.semantics import load_files
from kdsl.tuning.packages import built_kernel
from kdsl.tuning.store import Store


def run(package: Path, names: list[str] | None, output: Path, store_path: Path | None) -> None:
    require_extra("matplotlib", "kdsl report", "report")
    from kdsl.report.page import Section, render_page

    if (manifest := read_manifest(package)) is None:
        raise error(f"{package} is not a generated package", None, "give the folder that kdsl build wrote")
    refuse_standalone(manifest, package)
    for name in (name for name in names or () if name not in manifest.kernels):
        hint = suggest(name, manifest.kernels, f"it has {', '.join(manifest.kernels)}")
        raise error(f"{package} has no kernel '{name}'", None, hint)
    entries = {name: manifest.kernels[name] for name in names or manifest.kernels}
    program = with_gradients(load_files(sorted({package / entry["spec"] for entry in entries.values()})))
    sections = []
    with closing(Store(store_path, create=False)) as store:
        for name, entry in entries.items():
            kernel, evidence = program.kernel(name), gather(built_kernel(package, name), store)
            sections.append(Section(name, kernel.doc, lines_of(kernel, package / f"{entry['module']}.py"), evidence))
    page = render_page(package.resolve().name, sections)
    try:
        write_output(output, page, "<!-- {} -->")
    except OSError as failure:
        raise error(f"cannot write {output}: {failure.strerror}", None, "give -o a file in a folder") from None
    measured = sum(bool(each.evidence.runs or each.evidence.builds) for each in sections)
    print(f"wrote {output}, with measurements of {measured} of {len(sections)} kernels")
