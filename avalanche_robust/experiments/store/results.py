"""The `results.json` of a run."""

import json
import os
from pathlib import Path
from typing import Any

from avalanche_robust.experiments.store.migration import FORMAT, migrated


def read_results(path: Path) -> dict[str, Any]:
    """In today's format, whichever release wrote the file."""
    try:
        results = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON, so it is damaged or no run's: {error}") from None
    found = results.get("format") if isinstance(results, dict) else None
    if found not in range(1, FORMAT + 1):
        newer = isinstance(found, int) and found > FORMAT
        advice = "Upgrade avalanche-robust." if newer else "It is not from avalanche-robust."
        raise ValueError(f"{path} has format {found!r}, and this release reads {FORMAT}. {advice}")
    if missing := {"config", "stages", "train_seconds"} - set(results):
        raise ValueError(f"{path} lacks {', '.join(sorted(missing))}, so it is damaged.")
    try:
        return migrated(results)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is damaged: it lacks a readable {error}.") from None


def find_results(folder: Path) -> list[Path]:
    """Every results.json at or below `folder`. Links are followed, to each folder once."""
    found, visited = [], set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        is_new = (real := Path(parent).resolve()) not in visited
        visited.add(real)
        # A link back up would lead to runs outside `folder`.
        folders[:] = sorted(
            f for f in folders if is_new and Path(parent, f).resolve() not in real.parents
        )
        found += [Path(parent, "results.json")] * (is_new and "results.json" in files)
    return sorted(found)
