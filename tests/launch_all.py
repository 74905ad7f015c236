"""Launches the stock kernels and checks nothing, for compute-sanitizer to watch. See docs/architecture.md."""

import argparse

import torch

from kdsl import reference
from kdsl.runtime import configs
from kdsl.runtime.internals import gpu
from kdsl.tuning.offline import case_binding
from kdsl.tuning.packages import built_kernel
from tests.building import stock


def runs(kernel, device):
    """Each variant's default on small odd shapes, then each variant on the smallest workload that calls for it."""
    built = built_kernel(stock().folder, kernel.name)

    def bound(case):
        return case_binding(kernel, built, case, device)

    for case in reference.small_cases(kernel, 2):
        defaults = (configs.variant_default(each, bound(case).known) for each in built.variants)
        yield from ((case, config) for config in defaults if config is not None)
    smallest = {}
    for case in sorted(kernel.cases, key=lambda case: sum(each.count for each in bound(case).layouts.values())):
        hoppers = (configs.variant_default(each, bound(case).known) for each in built.variants if not each.is_portable)
        for config in filter(None, (built.choose(bound(case)).config, *hoppers)):
            smallest.setdefault(config["variant"], (case, config))
    yield from smallest.values()


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.launch_all", description=__doc__)
    parser.add_argument("kernels", nargs="*", help="all by default")
    program = stock().program
    for kernel in list(map(program.kernel, parser.parse_args().kernels)) or program.kernels:
        for case, config in runs(kernel, gpu.describe(torch.device("cuda"))):
            stock().trial(kernel.name, reference.make_inputs(kernel, case, "cuda")).run(config)
            torch.cuda.synchronize()
            print(kernel.name, case.label, config["variant"], flush=True)


if __name__ == "__main__":
    main()
