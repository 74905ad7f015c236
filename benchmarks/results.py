"""Stored results: one JSON file for each part and card, and for a race each Triton. A case's times are from one run."""

import importlib.metadata
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

Results = dict[str, Any]
FOLDER = Path(__file__).parent / "results"
CPU = "CPU"  # the card of a part that needs no GPU
_LIBRARIES = {"PyTorch": "torch", "Triton": "triton"}


def path_of(folder: Path, part: str, card: str) -> Path:
    return folder / f"{part}-{re.sub(r'[^a-z0-9]+', '-', card.lower())}.json"


def read(folder: Path, part: str, card: str) -> Results | None:
    path = path_of(folder, part, card)
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else None


def write(folder: Path, part: str, card: str, results: Results) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    path = path_of(folder, part, card)
    unfinished = path.with_suffix(".part")  # so that being killed now spoils nothing
    unfinished.write_text(json.dumps(results, ensure_ascii=False) + "\n", encoding="utf-8")
    unfinished.replace(path)


def setting(card: str, peers: Mapping[str, str] | None = None) -> Results:
    """What a run was measured with. `peers` gives the distribution of each library that may be installed."""
    installed = {
        name: each.version
        for name, distribution in {**_LIBRARIES, **(peers or {})}.items()
        for each in list(importlib.metadata.distributions(name=distribution))[:1]
    }
    return {"card": card, "cores": len(os.sched_getaffinity(0)), "versions": installed}


def family_of(contender: str) -> str:
    return contender.partition(":")[0]


def fastest_of_families(times: Mapping[str, float]) -> dict[str, float]:
    return {
        family: min(taken for name, taken in times.items() if family_of(name) == family)
        for family in map(family_of, times)
    }
