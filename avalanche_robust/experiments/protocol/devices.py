"""The device that a run trains on."""

import torch


def pick_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name != "cpu" and not (name == "cuda" or name.removeprefix("cuda:").isdigit()):
        raise ValueError(f"device is {name!r}; choose auto, cpu, cuda or cuda:N.")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= (found := torch.cuda.device_count()):
        raise ValueError(f"device is {name!r}, but PyTorch sees {found} GPUs here.")
    return device
