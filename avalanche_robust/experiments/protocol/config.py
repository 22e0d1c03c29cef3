"""What a run is: its options, and the presets that fill them in."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, get_args

import avalanche_robust
from avalanche_robust.experiments.protocol.names import labelled

Preset = Literal["demo", "cpu", "laptop", "paper"]
AttackName = Literal["pgd", "margin", "autoattack"]
Augmentation = Literal["none", "crop", "crop-flip", "nudge-flip"]

# The options that one method may set for itself, as in taba(lr=0.1).
METHOD_OPTIONS = (
    *("mem_size", "epochs", "batch_size", "lr", "weight_decay", "augment", "eps", "attack_steps"),
    *("mixed_rows", "mix_weight", "distillation_weight"),
)
MEMORY_SHARE = 0.04
MOST_MIXED_ROWS_PER_ROW = 16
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
    """Images in the memory; by default 4% of the training set, and at least one a class."""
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
    """Attack a sample of this size, with classes in proportion; by default the whole test set."""
    autoattack_samples: int = 1000
    fast: bool = True
    """--no-fast trains and measures in plain fp32."""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""

    def __post_init__(self) -> None:
        positive = ["stages", "epochs", "batch_size", "lr", "attack_steps"]
        positive += ["eval_samples", "autoattack_samples"]
        for name in positive:
            if (value := getattr(self, name)) is not None and not value > 0:
                raise ValueError(f"{name} is {value}; it must be above 0.")
        for name in ["mem_size", "weight_decay", "mixed_rows", "mix_weight", "distillation_weight"]:
            if (value := getattr(self, name)) is not None and not value >= 0:
                raise ValueError(f"{name} is {value}; it must be 0 or more.")
        if not 0 <= self.holdout < 1:
            raise ValueError(f"holdout is {self.holdout}; it is a share, from 0 to below 1.")
        if not 0 <= self.eps < 1:
            raise ValueError(
                f"eps is {self.eps:g}, but pixels lie in [0, 1]. For 8 grey levels, pass eps=8/255."
            )
        if self.mixed_rows > (most := max(1024, MOST_MIXED_ROWS_PER_ROW * self.batch_size)):
            raise ValueError(
                f"mixed_rows is {self.mixed_rows}, for each batch of {self.batch_size}. The limit "
                f"is {most}; half a batch is usual."
            )
        choices = [("attack", name, AttackName) for name in self.attacks]
        for name, value, kind in [*choices, ("augment", self.augment or "none", Augmentation)]:
            if value not in get_args(kind):
                raise ValueError(f"There is no {name} {value!r}; choose from {get_args(kind)}.")

    def training_attack(self, **changes: Any) -> Any:
        """The run's PGD."""
        options: dict[str, Any] = {"eps": self.eps, "steps": self.attack_steps}
        return avalanche_robust.PGD(**options | changes)

    def measuring_attack(self, name: str) -> Any:
        kinds = {"pgd": "PGD", "margin": "MarginAttack", "autoattack": "AutoAttack"}
        if name not in kinds:
            raise ValueError(f"There is no attack {name!r}; choose from {', '.join(kinds)}.")
        return getattr(avalanche_robust, kinds[name])(self.eps)

    def config(self, method: str | Callable[..., Any], seed: int = 0) -> "Config":
        """The options of one run. `method` is a name as on the command line, or a function."""
        shared = {field.name: getattr(self, field.name) for field in fields(Protocol)}
        return Config(**shared, method=labelled(method), seed=seed)


@dataclass(frozen=True)
class Config(Protocol):
    method: str = "taba"
    """A name or FILE.py:FUNCTION, with any arguments: 'taba(mixed_rows=8)'."""
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.seed < 0:
            raise ValueError(f"seed is {self.seed}; it must be 0 or more.")

    def resolved(self, training_images: int, classes: int = 0) -> "Config":
        """With the options that follow from the data filled in."""
        memory = self.mem_size
        if memory is None:
            memory = max(round(MEMORY_SHARE * training_images), classes)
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
