"""What a run is: its options, and the presets that fill them in."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, get_args

import avalanche_robust
from avalanche_robust.experiments.protocol.names import labelled, source

Preset = Literal["demo", "cpu", "laptop", "paper"]
AttackName = Literal["pgd", "margin", "autoattack"]
Augmentation = Literal["none", "crop", "crop-flip", "nudge-flip", "randaugment"]
NormName = Literal["linf", "l2"]
Head = Literal["linear", "cosine", "nearest-mean"]
Objective = Literal["trades", "mart"]
Optimizer = Literal["sgd", "adamw"]
Domains = Literal["rotated", "permuted", "stored"]
Codec = Literal["webp"]
LogName = Literal["tensorboard", "wandb"]
CHOICES = {"augment": Augmentation, "norm": NormName, "head": Head, "objective": Objective}
CHOICES |= {"optimizer": Optimizer, "domains": Domains, "mem_codec": Codec}

# The options that one method may set for itself, as in taba(lr=0.1).
METHOD_OPTIONS = (
    *("mem_size", "mem_per_class", "mem_codec", "head", "freeze", "objective", "optimizer"),
    *("epochs", "batch_size", "lr", "weight_decay", "augment", "eps", "norm", "attack_steps"),
    *("mixed_rows", "mix_weight", "distillation_weight"),
)
# A choice that changes the scale of other options brings their defaults with it.
BRINGS: dict[tuple[str, str], dict[str, Any]] = {
    ("norm", "l2"): {"eps": 0.5},
    ("norm", "linf"): {"eps": 8 / 255},
    ("optimizer", "adamw"): {"lr": 1e-3, "weight_decay": 0.05},
    ("optimizer", "sgd"): {"lr": 0.05, "weight_decay": 5e-4},
}
FINE_TUNING_FACTOR = 0.2  # on the rate, for a pretrained backbone that is not frozen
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
    """small-cnn, resnet8, resnet18, timm:NAME for a pretrained one, or FILE.py:FUNCTION."""
    input_size: int | None = None
    """Resize images to this side inside the model; for timm, by default the size that it learnt."""
    freeze: bool = False
    """Train only the head. BatchNorm's statistics stay too."""
    head: Head | None = None
    """What predicts; by default each method's own."""
    setting: Literal[1, 2] = 1
    """1: stages of equal size. 2: sizes drawn with the seed, 5% to 45% of the classes each."""
    stages: int = 5
    first_stage: int | None = None
    """Classes in the first stage; the other stages share the rest equally."""
    class_order: int | str | None = None
    """A seed (1993 gives iCaRL's order), or all labels or class names; by default label order."""
    domains: Domains | None = None
    """Each stage has all classes: turned, with pixels shuffled, or by an .npz's d_train."""
    mem_size: int | None = None
    """Images in the memory; by default 4% of the training set, and at least one a class."""
    mem_per_class: int | None = None
    """A memory that grows instead, by so many images for each class."""
    mem_codec: Codec | None = None
    """Fill the bytes of those raw images with compressed ones."""
    epochs: int = 12
    """In each stage."""
    batch_size: int = 64
    optimizer: Optimizer = "sgd"
    lr: float = 0.05
    """The peak of each stage's cycle; `best` keeps it constant. Follows --optimizer and --model."""
    weight_decay: float = 5e-4
    augment: Augmentation | None = None
    """A nudge shifts half as far as a crop. By default crop-flip, or nudge-flip under `laptop`;
    but crop for mnist and svhn, and none for digits."""
    norm: NormName = "linf"
    eps: float = 8 / 255
    """The radius, on pixels in [0, 1]; by default 0.5 for l2. Fractions such as 8/255 are fine."""
    attack_steps: int = 7
    """Of the PGD that trains; for `best`, the most. The `pgd` figure always takes 7."""
    objective: Objective | None = None
    """Added to each method that trains adversarially."""
    mixed_rows: int = 32
    """TABA's m'."""
    mix_weight: float = 1.0
    distillation_weight: float = 1.0
    """For `best`, a factor on both of its weights."""
    holdout: float = 0.0
    """Measure on this share of the training images: for tuning, or for data with no test split."""
    attacks: tuple[AttackName, ...] = ("pgd", "margin")
    """The attacks that measure each stage."""
    eval_samples: int | None = None
    """Attack a sample of this size, with classes in proportion; by default the whole test set."""
    autoattack_samples: int = 1000
    fast: bool = True
    """--no-fast trains and measures in plain fp32."""
    device: str = "auto"
    """auto, cpu, mps, cuda, cuda:N or N."""

    def __post_init__(self) -> None:
        positive = ["stages", "epochs", "batch_size", "lr", "attack_steps", "input_size"]
        for name in [*positive, "eval_samples", "autoattack_samples"]:
            if (value := getattr(self, name)) is not None and not value > 0:
                raise ValueError(f"{name} is {value}; it must be above 0.")
        weights = ["weight_decay", "mix_weight", "distillation_weight"]
        for name in [*weights, "mem_size", "mem_per_class", "mixed_rows", "eps"]:
            if (value := getattr(self, name)) is not None and not 0 <= value < float("inf"):
                raise ValueError(f"{name} is {value}; it must be 0 or more.")
        if not 0 <= self.holdout < 1:
            raise ValueError(f"holdout is {self.holdout}; it is a share, from 0 to below 1.")
        if self.norm == "linf" and self.eps >= 1:
            raise ValueError(
                f"eps is {self.eps:g}, but pixels lie in [0, 1]. For 8 grey levels, pass eps=8/255."
            )
        if self.mixed_rows > (most := max(1024, MOST_MIXED_ROWS_PER_ROW * self.batch_size)):
            raise ValueError(
                f"mixed_rows is {self.mixed_rows}, for each batch of {self.batch_size}. The limit "
                f"is {most}; half a batch is usual."
            )
        if self.first_stage is not None and self.setting == 2:
            raise ValueError("Setting 2 draws the size of every stage, so it takes no first_stage.")
        chosen = [(name, getattr(self, name), kind) for name, kind in CHOICES.items()]
        for name, value, kind in [*chosen, *(("attack", a, AttackName) for a in self.attacks)]:
            if value is not None and value not in get_args(kind):
                raise ValueError(f"There is no {name} {value!r}; choose from {get_args(kind)}.")

    def training_attack(self, **changes: Any) -> Any:
        """The run's PGD."""
        options: dict[str, Any] = {"eps": self.eps, "steps": self.attack_steps, "norm": self.norm}
        return avalanche_robust.PGD(**options | changes)

    def measuring_attack(self, name: str) -> Any:
        kinds = {"pgd": "PGD", "margin": "MarginAttack", "autoattack": "AutoAttack"}
        if name not in kinds:
            raise ValueError(f"There is no attack {name!r}; choose from {', '.join(kinds)}.")
        return getattr(avalanche_robust, kinds[name])(self.eps, norm=self.norm)

    def config(self, method: str | Callable[..., Any], seed: int = 0) -> Config:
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

    def resolved(self, training_images: int, classes: int = 0) -> Config:
        """With the memory and the augmentation filled in."""
        memory = self.mem_size
        if self.mem_per_class is not None:
            memory = self.mem_per_class * classes
        elif memory is None:
            memory = max(round(MEMORY_SHARE * training_images), classes)
        for_photos: Augmentation = "nudge-flip" if self.preset == "laptop" else "crop-flip"
        augment = self.augment or DIGIT_AUGMENTATION.get(self.data, for_photos)
        return replace(self, mem_size=memory, augment=augment)

    def for_data(self, data: Any) -> Config:
        """With all the options that follow from the data filled in."""
        changes: dict[str, Any] = {"class_order": _labels(self.class_order, data.class_names)}
        if data.stage_train is not None:
            if self.first_stage or self.setting == 2 or self.class_order is not None:
                raise ValueError(
                    "Domains and benchmarks have stages of their own, so first_stage, class_order "
                    "and Setting 2 do not apply."
                )
            changes["stages"] = int(data.stage_train.max()) + 1
        if self.augment is None and data.augment == "unknown":
            raise ValueError(
                "A run augments by itself, and has nothing that equals this benchmark's training "
                f"transforms. Choose augment= from {get_args(Augmentation)}."
            )
        own: Any = "none" if self.domains == "permuted" else data.augment
        config = replace(self, augment=self.augment or own, **changes)
        return config.resolved(len(data.y_train), len(data.class_names))


PRESETS: dict[str, dict[str, Any]] = {
    "demo": {"eps": 0.1, "epochs": 8, "batch_size": 32, "mixed_rows": 16, "mem_size": 200},
    "cpu": {},
    "laptop": {"model": "resnet8", "epochs": 8, "batch_size": 128, "mixed_rows": 64},
    "paper": {
        "model": "resnet18",
        "mem_size": 2000,
        "epochs": 28,
        "batch_size": 128,
        "mixed_rows": 64,
        "lr": 0.1,
    },
}


def preset(name: str | None = None, data: Any = "digits", **overrides: Any) -> Protocol:
    """A preset's protocol.

    Args:
        name: "demo", "cpu", "laptop" or "paper"; by default "demo" for digits, and else "cpu".
        data: A name, an .npz file, a folder, or any Avalanche benchmark of images.
        overrides: Any option of the command line, with underscores for dashes.
    """
    name = name or ("demo" if data == "digits" else "cpu")
    if name not in PRESETS:
        raise ValueError(f"There is no preset {name!r}; choose from {', '.join(PRESETS)}.")
    base = Protocol(**{"data": source(data), "preset": name, **PRESETS[name]})
    return replace(base, **with_defaults(overrides, base))


def with_defaults(changes: dict[str, Any], base: Protocol) -> dict[str, Any]:
    """`changes`, and the defaults that they bring with them."""
    if changes.get("mem_per_class") is not None and changes.get("mem_size") is not None:
        raise ValueError("mem_size and mem_per_class both give the memory's size; pass one.")
    brought: dict[str, Any] = {"mem_per_class": None} if "mem_size" in changes else {}
    for (name, choice), defaults in BRINGS.items():
        if changes.get(name) == choice != getattr(base, name):
            brought |= defaults
    if changes.get("model", "").startswith("timm:") and not changes.get("freeze"):
        brought["lr"] = round(FINE_TUNING_FACTOR * brought.get("lr", base.lr), 12)
    return brought | changes


def stored_config(options: dict[str, Any], method: str | None = None) -> Config:
    known = {field.name: options[field.name] for field in fields(Config)}
    # Only `joint` has stages of its own; any other stored label may be no name at all.
    name = "joint" if known["method"].partition("(")[0] == "joint" else Config.method
    known["method"] = method or name
    return Config(**known)


def _labels(order: Any, names: list[str]) -> Any:
    """A seed as it is; labels or class names, in a list or with commas, as labels."""
    if order is None or isinstance(order, int):
        return order
    given = [str(item).strip() for item in (order.split(",") if isinstance(order, str) else order)]
    for spelling in (names, [str(label) for label in range(len(names))]):
        if sorted(given) == sorted(spelling):
            return tuple(spelling.index(item) for item in given)
    raise ValueError(
        f"class_order must list each of the {len(names)} classes once, by label from 0 or by name. "
        f"It has {len(given)} entries, {len(set(given))} of them different."
    )
