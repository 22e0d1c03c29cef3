"""The `results.json` of a run."""

import json
from pathlib import Path
from typing import Any

FORMAT = 1


def read_results(path: Path) -> dict[str, Any]:
    try:
        results = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON, so it is damaged or no run's: {error}") from None
    found = results.get("format") if isinstance(results, dict) else None
    if found != FORMAT:
        newer = isinstance(found, int) and found > FORMAT
        advice = "Upgrade avalanche-robust." if newer else "It is not from avalanche-robust."
        raise ValueError(f"{path} has format {found!r}, and this release reads {FORMAT}. {advice}")
    if missing := {"config", "stages", "train_seconds"} - set(results):
        raise ValueError(f"{path} lacks {', '.join(sorted(missing))}, so it is damaged.")
    return results
