"""Finding the runs in a folder, and deciding which of them count."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from avalanche_robust.experiments.protocol.names import OTHER_THREAT

from ..store.results import find_results, read_results

# Runs may differ in these and still be seeds of one experiment: the fingerprint names the data.
INCIDENTAL = ("seed", "attacks", "data", "device", "eval_samples", "autoattack_samples")


@dataclass(frozen=True)
class Stage:
    """Accuracies by measure: `clean`, each attack's name, and `worst_case`."""

    classes_seen: int
    attacks: frozenset[str]
    accuracy: dict[str, float]
    samples: dict[str, int]
    by_experience: dict[str, list[float]]


@dataclass(frozen=True)
class Run:
    where: str
    seed: int
    config: dict[str, Any]
    method: dict[str, Any]
    data: dict[str, Any]
    trained_by: list[dict[str, Any]]
    train_seconds: float
    stages: list[Stage]
    remarks: dict[str, str]  # what its row must say, whatever the other rows do
    experiment: str  # equal for the runs that may be averaged

    @property
    def last(self) -> Stage:
        return self.stages[-1]

    @property
    def schedule(self) -> tuple[int, ...]:
        """The classes seen after each stage; or its number, where stages are domains."""
        counts = [stage.classes_seen for stage in self.stages]
        return tuple(range(1, len(counts) + 1) if self.has_domains else counts)

    @property
    def has_domains(self) -> bool:
        return len({stage.classes_seen for stage in self.stages}) < len(self.stages)


class LeftOut(NamedTuple):
    where: str
    reason: str


def find_runs(folder: Path) -> tuple[list[Run], list[LeftOut]]:
    """The finished runs, one for each seed of an experiment, and the rest with the reason."""
    paths = find_results(folder)
    if not paths:
        raise FileNotFoundError(
            f"There is no results.json at or below {folder}. Give the folder that `run` or "
            "`compare` had as --out."
        )
    finished, unfinished, unreadable = [], [], []
    for path in paths:
        where = path.relative_to(folder).as_posix()
        try:
            results = read_results(path)
            if results["finished"]:
                finished.append(_parse(where, results))
            else:
                unfinished.append(LeftOut(where, _progress(results)))
        except (OSError, ValueError, TypeError) as error:
            unreadable.append(LeftOut(where, f"Unreadable: {error}"))
        except KeyError as key:
            unreadable.append(LeftOut(where, f"Unreadable: it lacks {key}."))
    if len(unreadable) == len(paths):
        raise ValueError("\n".join(f"{folder / where}: {reason}" for where, reason in unreadable))
    runs, repeats = _without_repeats(finished)
    return runs, sorted(unfinished + unreadable + repeats)


def _parse(where: str, results: dict[str, Any]) -> Run:
    config = results["config"]
    if not results["stages"]:
        raise ValueError("it is marked finished, but has no stages.")
    decisive = {key: value for key, value in config.items() if key not in INCIDENTAL}
    method = results["method"]
    # A built-in method's options follow from its revision; a user's may follow from this package.
    is_own = isinstance(method["revision"], str)
    decisive["method"] = {key: value for key, value in method.items() if is_own or key != "options"}
    if "model_code" in config:
        decisive["model"] = config["model"].rpartition(":")[2]
    return Run(
        where=where,
        seed=config["seed"],
        config=config,
        method=method,
        data=results["data"],
        trained_by=results["trained_by"],
        train_seconds=results["train_seconds"],
        stages=[_parse_stage(stage) for stage in results["stages"]],
        remarks=_remarks(results),
        experiment=json.dumps(
            [results["data"]["fingerprint"], decisive, results.get("extends", {}).get("classes")],
            sort_keys=True,
        ),
    )


def _remarks(results: dict[str, Any]) -> dict[str, str]:
    stages = results["stages"]
    remarks = {
        "mem_codec": results["config"]["mem_codec"],
        "trained under": results["method"]["options"].get("trained_under"),
        "collapsed in stage": next(
            (n for n, s in enumerate(stages, 1) if s.get("collapsed")), None
        ),
    }
    if "inherited" in stages[-1] and stages[-1]["inherited"]["clean"] is None:
        remarks["measured on"] = "new classes only"
    return {name: str(value) for name, value in remarks.items() if value}


def _parse_stage(stage: dict[str, Any]) -> Stage:
    accuracy = {"clean": stage["clean"], **stage["robust"]}
    if any(OTHER_THREAT not in attack for attack in stage["robust"]):
        accuracy["worst_case"] = stage["worst_case"]
    return Stage(
        classes_seen=stage["classes_seen"],
        attacks=frozenset(attack for attack in stage["robust"] if OTHER_THREAT not in attack),
        accuracy=accuracy,
        samples={measure: stage["samples"][measure] for measure in accuracy},
        by_experience=stage["by_experience"],
    )


def _progress(results: dict[str, Any]) -> str:
    done = len(results["stages"])
    return f"Unfinished, with {done} stage{'' if done == 1 else 's'} done."


def _without_repeats(runs: list[Run]) -> tuple[list[Run], list[LeftOut]]:
    """Of two runs with one seed, the better measured counts."""
    kept: dict[tuple[str, int], Run] = {}
    repeats = []
    for run in sorted(runs, key=lambda run: -sum(run.last.samples.values())):
        first = kept.setdefault((run.experiment, run.seed), run)
        if first is not run:
            repeats.append(LeftOut(run.where, f"Same options and seed as {first.where}."))
    return sorted(kept.values(), key=lambda run: (run.seed, run.where)), repeats
