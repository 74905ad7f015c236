"""Compares two commits' records of a kernel, and compiles only the launches whose source differs."""

import difflib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tests.replay import assembly, worker
from tests.replay.commits import Failure, Side
from tests.replay.records import Binary, Call, Launch, Source, cached, digest

Subject = tuple[Source, str, str]  # with a kernel's name and a target


@dataclass(frozen=True)
class Difference:
    variant: str
    label: str  # of the call
    kind: str
    details: str


@dataclass(frozen=True)
class Comparison:
    old: Side
    new: Side
    variants: list[str] | None
    depth: str  # which calls are compiled: "none", "quick" for one of each variant, or "all"
    listings: Path | None  # where the diffs of binaries go
    counts: Counter[str] = field(default_factory=Counter)

    def differences(self, subject: Subject) -> Iterator[Difference]:
        old, new = (self._calls(side, subject) for side in (self.old, self.new))
        compiled = self._to_compile(old)
        for label in old | new:
            variant = (old.get(label) or new[label]).config.get("variant", "")
            if label not in old or label not in new:
                yield Difference(variant, label, "call added" if label in new else "call removed", "")
                continue
            self.counts["calls"] += 1
            found = list(_host_differences(old[label], new[label]))
            if label in compiled and len(old[label].launches) == len(new[label].launches):
                found += self._binary_differences(subject, label, new[label])
            yield from (Difference(variant, label, *each) for each in found)

    def warm(self, subject: Subject) -> None:
        for label in self._to_compile(self._calls(self.old, subject)):
            for number, key in enumerate(self.old.ask(worker.source_keys, *subject, label)):
                _binary(self.old, key, *subject, label, number)

    def _calls(self, side: Side, subject: Subject) -> dict[str, Call]:
        calls = side.ask(worker.calls, *subject).items()
        return {
            label: call for label, call in calls if not self.variants or call.config.get("variant") in self.variants
        }

    def _to_compile(self, calls: dict[str, Call]) -> list[str]:
        """A variant's last call is a table entry, if it has any."""
        variants = {label: call.config["variant"] for label, call in calls.items() if call.launches}
        last = {variant: label for label, variant in variants.items()}
        return {"none": [], "quick": list(last.values()), "all": list(variants)}[self.depth]

    def _binary_differences(self, subject: Subject, label: str, call: Call) -> Iterator[tuple[str, str]]:
        old_keys, new_keys = (side.ask(worker.source_keys, *subject, label) for side in (self.old, self.new))
        for number, (launch, old_key, new_key) in enumerate(zip(call.launches, old_keys, new_keys, strict=True)):
            if old_key == new_key:
                self.counts["launches with the same source"] += 1
                continue
            old = _binary(self.old, old_key, *subject, label, number)
            new = _binary(self.new, new_key, *subject, label, number)
            self.counts["binaries compared" if old.resources or new.resources else "that compile on neither side"] += 1
            if found := assembly.difference(old, new):
                kind, details = found
                saved = self._save_diff(f"{launch.function}-{subject[2]}-{digest(old_key, new_key)[:6]}", old, new)
                yield f"{launch.function} binary: {kind}", f"{details} {saved}".strip()

    def _save_diff(self, name: str, old: Binary, new: Binary) -> str:
        if self.listings is None:
            return ""
        self.listings.mkdir(parents=True, exist_ok=True)
        for side, binary in (("old", old), ("new", new)):
            text = "\n".join(assembly.listing(binary)) if binary.resources else binary.assembly
            (self.listings / f"{name}.{side}.s").write_text(f"{text}\n", "utf-8")
            if binary.cubin:
                (self.listings / f"{name}.{side}.ptx").write_text(binary.assembly, "utf-8")
        return f"(diff {self.listings / name}.{{old,new}}.s)"


def _binary(side: Side, key: str, *launch: Any) -> Binary:
    try:
        return cached(key, lambda: side.run(worker.binary, *launch))
    except Failure as failure:  # not kept, since it may be the machine's fault
        return Binary(str(failure))


def _host_differences(old: Call, new: Call) -> Iterator[tuple[str, str]]:
    if old.config != new.config:
        yield "configuration", _changed_items(old.config, new.config)
    for name in old.facts | new.facts:
        if old.facts.get(name) != new.facts.get(name):
            yield name, _change(old.facts.get(name), new.facts.get(name))
    if len(old.launches) != len(new.launches):
        yield "launches", " -> ".join(str([launch.function for launch in each.launches]) for each in (old, new))
        return
    for before, after in zip(old.launches, new.launches, strict=True):
        yield from ((f"{after.function} {kind}", details) for kind, details in _launch_differences(before, after))


def _launch_differences(old: Launch, new: Launch) -> Iterator[tuple[str, str]]:
    if old.grid != new.grid:
        yield "grid", f"{old.grid} -> {new.grid}"
    if old.options != new.options:
        yield "options", _changed_items(old.options, new.options)
    if old.arguments != new.arguments:
        before, after = Counter(old.arguments), Counter(new.arguments)
        kind = " reordered" if before == after else " dropped" if before > after else ""
        yield f"arguments{kind}", _edits(old.arguments, new.arguments)


def _change(old: Any, new: Any) -> str:
    if isinstance(old, dict) and isinstance(new, dict):
        return _changed_items(old, new)
    return _edits(old, new) if isinstance(old, list) and isinstance(new, list) else f"{old} -> {new}"


def _changed_items(old: dict[str, Any], new: dict[str, Any]) -> str:
    return ", ".join(f"{k} {_change(old.get(k), new.get(k))}" for k in old | new if old.get(k) != new.get(k))


def _edits(old: Sequence[str], new: Sequence[str]) -> str:
    edits = (each for each in difflib.SequenceMatcher(None, old, new, False).get_opcodes() if each[0] != "equal")
    return "; ".join(f"#{a} [{', '.join(old[a:b])}] -> [{', '.join(new[c:d])}]" for _, a, b, c, d in edits)
