from kdsl.runtime.tables import Entry, Shape
from kdsl.tuning.cover import cover


def tied(rows, variants):
    return [Entry(Shape({}, {"M": rows}, []), {"variant": each}, 1.0, "code", "3.6.0") for each in variants]


def covered(*ties, table=()):
    return "".join(entry.config["variant"] for entry in cover([tied(*each) for each in enumerate(ties)], table))


def test_the_fastest_wins_unless_another_serves_more_shapes():
    assert covered("ab", "cd") == "ac"
    assert covered("ab", "cb", "d", "ed") == "bbdd"


def test_what_the_table_keeps_for_another_shape_is_free():
    assert covered("ab", table=tied(9, "b")) == "b"
    assert covered("ab", table=tied(0, "b")) == "a"
