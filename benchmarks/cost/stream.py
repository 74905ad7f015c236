"""The shapes that the stream schedule's estimates are fitted to: attention in real models, from decode to prefill."""

import itertools
from collections.abc import Iterator

from benchmarks.cost.subjects import Subject
from benchmarks.cost.sweep import Effort
from kdsl.semantics.kernel import Value

EFFORT = Effort(candidates=8, climbs=1)
_SHORT_FP8 = ((1, (8, 2), 400, 400, 256), (2, (2, 4), 600, 600, 128), (1, (2, 4), 1000, 1000, 256))


def dense(batch: int, heads: tuple[int, int], rows: int, keys: int, size: int, **more: Value) -> Subject:
    """`heads` are those of the keys, and the queries' for each."""
    sizes = {"B": batch, "G": heads[0], "R": heads[1], "I": rows, "J": keys, "D": size, "E": size}
    return Subject("attention", sizes | more)


def paged(batch: int, tokens: int, keys: int, workload: str = "llama3_8b_decode", **more: Value) -> Subject:
    pages = keys // 16
    return Subject("paged_attention", {"B": batch, "N": tokens, "W": pages, "P": batch * pages} | more, workload)


def latent(batch: int, heads: int, keys: int) -> Subject:
    return Subject("latent_decode", {"B": batch, "H": heads, "W": keys // 64, "P": batch * keys // 64})


def ragged(batch: int, longest: int) -> Subject:
    tokens = (batch // 5 * 22 + (0, 1, 5, 10, 20)[batch % 5]) * longest // 10
    return Subject("varlen_attention", {"B": batch, "length": longest, "N": tokens, "L": tokens}, "llama3_8b_mixed")


def draft(kernel: str, file: str, **values: Value) -> Subject:
    return Subject(kernel, values, spec=f"examples/{file}.kspec")


def _families() -> Iterator[list[Subject]]:
    encoders = ((2, 12, 4096), (96, 12, 197), (24, 16, 577), (32, 12, 512), (4, 20, 1500), (128, 12, 128), (1, 12, 384))
    yield [dense(b, (h, 1), n, n, 64, causal=False) for b, h, n in encoders]
    prompts = ((1, 4096), (16, 512), (1, 512), (3, 1100), (48, 128), (1, 1024), (1, 100), (1, 256), (8, 256))
    yield [dense(b, (8, 4), n, n, 128) for b, n in prompts]
    yield [dense(b, (16, 1), n, n, 72, causal=False) for b, n in ((2, 4096), (16, 729), (32, 256))]
    yield [dense(b, (32, 1), n, n, 96) for b, n in ((2, 4096), (4, 700))]
    yield [dense(b, (16, 1), n, n, 192, E=128) for b, n in ((2, 4096), (4, 700))]
    yield [dense(b, (8, 2), n, n, 256) for b, n in ((2, 4096), (4, 700))]
    yield [dense(b, (8, 8), n, n, 64) for b, n in ((1, 4096), (4, 700), (1, 300))]
    short = ((2, 1024), (3, 768), (5, 640), (9, 384), (14, 512))
    long = ((3, 32768), (7, 8192), (11, 8192), (20, 4096), (26, 3072), (36, 2048), (48, 2048), (60, 1024), (100, 1024))
    yield [paged(b, b, n) for b, n in (*short, *long)]
    yield [dense(b, (8, 4), 1, n, 64) for b, n in ((1, 100), (1, 400), (1, 1500), (1, 8000), (8, 700), (64, 2000))]
    yield [latent(*each) for each in ((2, 16, 4096), (32, 16, 2048), (100, 32, 512), (3, 64, 1024), (40, 64, 4096))]
    yield [latent(*each) for each in ((160, 64, 1024), (4, 128, 4096), (32, 128, 2048), (80, 128, 1024))]
    yield [latent(*each) for each in ((1, 64, 512), (2, 128, 1024), (1, 128, 2048), (4, 16, 512), (6, 32, 768))]
    yield [Subject("fp8_attention", dense(*each).values) for each in _SHORT_FP8]
    yield [paged(b, b, 2 * n, "llama3_8b_fp8") for b, n in (*short, *long)]
    yield [draft("token_log_probs", "drafts/training", N=n, V=65536) for n in (2048, 200, 16)]
    yield [ragged(b, n) for b, n in ((8, 512), (24, 1024), (3, 4096))]
    yield [draft("triangle_attention", "drafts/proteins"), draft("sink_attention", "drafts/serving")]
    yield [draft("mla_prefill", "drafts/serving"), draft("hstu_attention", "drafts/recommenders")]


# The families take turns, so that a sweep that is cut short has some of each.
SUBJECTS = list(filter(None, itertools.chain(*itertools.zip_longest(*_families()))))
