"""What a run is: its options, and the presets that fill them in."""

from dataclasses import dataclass, fields, replace
from typing import Any, Literal

import torch

from avalanche_robust.attacks.autoattack import AutoAttack
from avalanche_robust.attacks.margin import MarginAttack
from avalanche_robust.attacks.pgd import PGD
from avalanche_robust.attacks.threat import Attack

Preset = Literal["demo", "cpu", "laptop", "paper"]
AttackName = Literal["pgd", "margin", "autoattack"]
Augmentation = Literal["none", "crop", "crop-flip", "nudge-flip"]

MEMORY_SHARE = 0.04
# A mirrored digit is another digit or none, and an 8x8 one has no room to shift.
DIGIT_AUGMENTATION: dict[str, Augmentation] = {"digits": "none", "mnist": "crop", "svhn": "crop"}


@dataclass(frozen=True)
class Protocol:
    """All that the runs of one comparison share. The defaults are the `cpu` preset's."""

    data: str = "digits"
    """digits, cifar10, cifar100, mnist, fashion-mnist, svhn, tiny-imagenet, an .npz or a folder."""
    preset: Preset = "cpu"
    """Sets the defaults of the options below: demo for digits, else cpu, unless you name one."""
    model: str = "small-cnn"
    """small-cnn, resnet8, resnet18, or FILE.py:FUNCTION."""
    setting: Literal[1, 2] = 1
    """1: stages of equal size. 2: sizes drawn with the seed, 5% to 45% of the classes each."""
    stages: int = 5
    class_order: int | None = None
    """A seed that shuffles the classes; by default they come in label order."""
    mem_size: int | None = None
    """Images in the memory; by default 4% of the training set."""
    epochs: int = 12
    """In each stage."""
    batch_size: int = 64
    lr: float = 0.05
    """The peak of each stage's one-cycle schedule."""
    weight_decay: float = 5e-4
    augment: Augmentation | None = None
    """A nudge shifts half as far as a crop. By default crop-flip, or nudge-flip under `laptop`;
    but crop for mnist and svhn, and none for digits."""
    eps: float = 8 / 255
    """The L-infinity radius, on pixels in [0, 1]. Fractions such as 8/255 are fine."""
    attack_steps: int = 7
    """Of the PGD that trains; for `best`, the most. The `pgd` figure always takes 7."""
    mixed_rows: int = 32
    """TABA's m'."""
    mix_weight: float = 1.0
    distillation_weight: float = 1.0
    """For `best`, a factor on both of its weights."""
    holdout: float = 0.0
    """For tuning: measure on this share of the training images, and never on the test set."""
    attacks: tuple[AttackName, ...] = ("pgd", "margin")
    """The attacks that measure each stage."""
    eval_samples: int | None = None
    """Attack a class-balanced sample of this size; by default the whole test set."""
    autoattack_samples: int = 1000
    fast: bool = True
    """--no-fast trains and measures in plain fp32."""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""

    def __post_init__(self) -> None:
        positive = ["stages", "epochs", "batch_size", "lr", "eval_samples", "autoattack_samples"]
        for name in positive:
            if (value := getattr(self, name)) is not None and not value > 0:
                raise ValueError(f"{name} is {value}; it must be above 0.")
        for name in ["mem_size", "weight_decay", "mixed_rows", "mix_weight", "distillation_weight"]:
            if (value := getattr(self, name)) is not None and not value >= 0:
                raise ValueError(f"{name} is {value}; it must be 0 or more.")
        if not 0 <= self.holdout < 1:
            raise ValueError(f"holdout is {self.holdout}; it is a share, from 0 to below 1.")
        self.training_attack()
        for name in self.attacks:
            self.measuring_attack(name)

    def training_attack(self) -> PGD:
        return PGD(self.eps, self.attack_steps)

    def measuring_attack(self, name: str) -> Attack:
        kinds: dict[str, Any] = {"pgd": PGD, "margin": MarginAttack, "autoattack": AutoAttack}
        if name not in kinds:
            raise ValueError(f"There is no attack {name!r}; choose from {', '.join(kinds)}.")
        return kinds[name](self.eps)

    def config(self, method: str, seed: int) -> "Config":
        shared = {field.name: getattr(self, field.name) for field in fields(Protocol)}
        return Config(**shared, method=method, seed=seed)


@dataclass(frozen=True)
class Config(Protocol):
    method: str = "taba"
    """A name from docs/experiments.md, or FILE.py:FUNCTION."""
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.seed < 0:
            raise ValueError(f"seed is {self.seed}; it must be 0 or more.")

    def resolved(self, training_images: int) -> "Config":
        """With the options that follow from the data filled in."""
        memory = round(MEMORY_SHARE * training_images) if self.mem_size is None else self.mem_size
        for_photos: Augmentation = "nudge-flip" if self.preset == "laptop" else "crop-flip"
        augment = self.augment or DIGIT_AUGMENTATION.get(self.data, for_photos)
        return replace(self, mem_size=memory, augment=augment)


PRESETS: dict[str, dict[str, Any]] = {
    "demo": {"eps": 0.1, "epochs": 8, "batch_size": 32, "mixed_rows": 16, "mem_size": 200},
    "cpu": {},
    "laptop": {"model": "resnet8", "epochs": 8, "batch_size": 128, "mixed_rows": 64},
    "paper": {
        "model": "resnet18",
        "mem_size": 2000,
        "epochs": 40,
        "batch_size": 128,
        "mixed_rows": 64,
        "lr": 0.1,
    },
}


def preset(name: str | None = None, data: str = "digits", **overrides: Any) -> Protocol:
    """A preset's protocol, with any option overridden."""
    name = name or ("demo" if data == "digits" else "cpu")
    if name not in PRESETS:
        raise ValueError(f"There is no preset {name!r}; choose from {', '.join(PRESETS)}.")
    return Protocol(**{"data": data, "preset": name, **PRESETS[name], **overrides})


def pick_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name != "cpu" and not (name == "cuda" or name.removeprefix("cuda:").isdigit()):
        raise ValueError(f"device is {name!r}; choose auto, cpu, cuda or cuda:N.")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= (found := torch.cuda.device_count()):
        raise ValueError(f"device is {name!r}, but PyTorch sees {found} GPUs here.")
    return device
