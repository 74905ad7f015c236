"""Makes one wgmma of several whose second operands follow each other in shared memory.

The hardware has a wgmma for any multiple of 8 columns, and Triton only for powers of two. Two for 128 and 16 columns
read the first operand twice, and take as long as one for 168. A kernel marks each that widens the one before it, and is
right whether or not they are joined.
"""

import re

MARK = "// widens the wgmma before:"  # packages have it, so it must not change
_START, _END = "wgmma.fence.sync.aligned;", "wgmma.commit_group.sync.aligned;"
_WGMMA = re.compile(
    r"(?P<head>wgmma\.mma_async\S*?m64n)(?P<width>\d+)(?P<types>\S+) \{(?P<sums>[^}]*)\}(?P<operands>.*)"
)
_REGISTER = re.compile(r"%\w+")


def with_wide_wgmmas(ptx: str) -> str:
    done, *rest = ptx.split(MARK)
    for after in rest:
        done = _joined(done, after) or done + MARK + after
    return done


def _joined(before: str, after: str) -> str | None:
    """The group of wgmmas that ends `before` moves into the one that starts `after`, where both have their operands."""
    earlier, _, tail = before.rpartition(_START)
    group, _, between = tail.partition(_END)
    own, _, later = after.partition(_END)
    wide, narrow = list(_WGMMA.finditer(group)), list(_WGMMA.finditer(own))
    if not wide or len(wide) != len(narrow) or len({each["sums"] for each in wide}) > 1:
        return None
    crossed = _WGMMA.sub("", group[wide[0].start() :]) + between + own
    if not set(_REGISTER.findall(wide[0]["sums"])).isdisjoint(_REGISTER.findall(crossed)):
        return None
    steps = iter(wide)

    def widened(rest: re.Match[str]) -> str:
        main = next(steps)
        width = int(main["width"]) + int(rest["width"])
        return f"{main['head']}{width}{main['types']} {{{main['sums']},{rest['sums']}}}{main['operands']}"

    return earlier + _WGMMA.sub("", group) + between + "//" + _WGMMA.sub(widened, own) + _END + later
