"""A seeded slice of the mutation fuzzer. mutants.py runs any number."""

from tests.package.mutants import builds, mutant

COUNT = 100


def test_a_mutant_builds_or_gives_a_located_error() -> None:
    built = 0
    for seed in range(COUNT):
        try:
            built += builds(mutant(seed))
        except Exception as failure:
            failure.add_note(mutant(seed))
            raise
    assert COUNT // 8 < built < COUNT
