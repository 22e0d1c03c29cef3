"""Bringing results of any earlier format up to today's."""

from dataclasses import asdict
from typing import Any

from avalanche_robust.experiments.protocol.config import Config
from avalanche_robust.experiments.protocol.names import as_data

FORMAT = 2
FIRST_OPTIONS = (
    *("data", "preset", "model", "setting", "stages", "class_order", "mem_size", "epochs"),
    *("batch_size", "lr", "weight_decay", "augment", "eps", "attack_steps", "mixed_rows"),
    *("mix_weight", "distillation_weight", "holdout", "attacks", "eval_samples"),
    *("autoattack_samples", "fast", "device", "method", "seed"),
)


def migrated(results: dict[str, Any]) -> dict[str, Any]:
    if results["format"] == 1:
        results = _from_format_1(results)
    # An option that came later defaults to what runs did before it, so it needs no new format.
    later = {k: v for k, v in as_data(asdict(Config())).items() if k not in FIRST_OPTIONS}
    return results | {"config": results["config"] | later | results["config"]}


def _from_format_1(results: dict[str, Any]) -> dict[str, Any]:
    import numpy as np  # the command line's --help does without

    config, environment = dict(results["config"]), results.get("environment", {})
    target = config["method"]
    name = target.rpartition(":")[2] if ".py:" in target else target
    method: dict[str, Any] = {"name": name, "arguments": {}, "revision": 1, "options": {}}
    is_binary = name.partition("+")[0] in ("flair", "icarl")
    if "method_code" in config:
        method["revision"] = config.pop("method_code")
    elif is_binary and environment.get("versions", {}).get("avalanche-robust") == "0.1.0":
        pass  # 0.2.0 changed their rates, and the head of flair
    elif "lr" in config:
        factor = 0.4 * results["data"]["classes"] if is_binary else 3 if name == "best" else 1
        method |= {"revision": 1 + is_binary, "options": {"lr": config["lr"] * factor}}
    if isinstance(seed := config.get("class_order"), int):  # it drew with another generator
        order = np.random.default_rng(seed).permutation(results["data"]["classes"])
        config["class_order"], results = order.tolist(), results | {"class_order_seed": seed}
    stages = list(range(1, len(results["stages"]) + 1))
    trained_by = [{"stages": stages, **environment}]
    return results | {"format": 2, "config": config, "method": method, "trained_by": trained_by}
