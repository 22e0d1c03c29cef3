"""A run's model as a file that needs nothing but torch."""

import io
import json
from pathlib import Path

import torch

from avalanche_robust.experiments.store.folder import RunFolder
from avalanche_robust.experiments.store.saved import load_model
from avalanche_robust.files import write_atomically


def export(
    run: Path | str,
    out: Path | str | None = None,
    stage: int | None = None,
    model: str | None = None,
) -> Path:
    """Write what `load_model` gives as a `torch.export` program, for batches of any size.

    `torch.export.load(out).module()` opens it. It holds `class_names.json` as an extra file.

    Args:
        run: The run's folder.
        out: A file that does not exist yet; by default model.pt2 in that folder.
        stage: As for `load_model`.
        model: As for `load_model`.
    """
    folder = RunFolder(Path(run).expanduser())
    net, data = load_model(run, stage, model), folder.whole_results()["data"]
    out = folder.path / "model.pt2" if out is None else Path(out).expanduser()
    if out.exists():
        raise FileExistsError(f"{out} exists already. Delete it, or name another file.")
    example, batch = torch.rand(2, *data["shape"]), torch.export.Dim.AUTO
    program = torch.export.export(
        net.requires_grad_(False), (example,), dynamic_shapes=[{0: batch}]
    )
    for node in program.graph.nodes:
        node.meta.pop(
            "stack_trace", None
        )  # it would carry the user's paths to whoever gets the file
    names = {"class_names.json": json.dumps(data["class_names"][: len(net.classes)])}
    torch.export.save(program, file := io.BytesIO(), extra_files=names)
    out.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(out, file.getvalue())
    return out
