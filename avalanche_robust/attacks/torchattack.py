"""Any torchattacks attack, behind this package's `attack(model, x, y)`."""

import inspect
from annotationlib import Format
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_robust.attacks.examined import attacking, likeliest
from avalanche_robust.attacks.norms import Ball
from avalanche_robust.attacks.threat import Classifier

# These hand their labels to cross-entropy and nothing else, so class weights work unchanged.
TAKE_SOFT_LABELS = frozenset(
    {"BIM", "DIFGSM", "EOTPGD", "FFGSM", "FGSM", "MIFGSM", "NIFGSM", "PGD", "PGDL2", "RFGSM"}
)
# These need no gradient, or average it over a model's randomness.
TAILORED = frozenset({"EOTPGD", "OnePixel", "Pixle", "SPSA", "Square"})


class TorchAttack:
    """`TorchAttack(torchattacks.FGSM, eps=4/255)` runs that attack on the model it is handed.

    Soft labels pass through to the attacks in `TAKE_SOFT_LABELS`. Every other attack is aimed at
    each row's heaviest class.
    """

    def __init__(self, attack_class: type, **options: Any) -> None:
        if not isinstance(attack_class, type):
            raise TypeError(
                "TorchAttack takes an attack's class and builds it for each model. "
                "Write TorchAttack(torchattacks.PGD, eps=8/255)."
            )
        signature = inspect.signature(attack_class, annotation_format=Format.STRING)
        arguments = signature.bind(None, **options)
        arguments.apply_defaults()
        norm = arguments.arguments.get("norm", "L2" if "L2" in attack_class.__name__ else "Linf")
        self.norm = norm.lower()
        self.eps = arguments.arguments.get("eps") if self.norm in ("linf", "l2") else None
        if self.eps is not None:
            Ball(self.eps, self.norm)
        self.attack_class = attack_class
        self.options = options
        # Its own prefix, so that torchattacks' weaker AutoAttack never passes for the standard.
        self.name = f"Torch{attack_class.__name__}"

    def __call__(self, model: Classifier, x: Tensor, y: Tensor) -> Tensor:
        with attacking(model, x, y, in_a_loop=True, tailored=self.tailored) as (model, x, y):
            if self.attack_class.__name__ not in TAKE_SOFT_LABELS:
                y = likeliest(y)
            with torch.enable_grad():
                attack = self.attack_class(_Opaque(model, x.device), **self.options)
                return attack(x.contiguous(), y).detach()

    @property
    def tailored(self) -> bool:
        return self.attack_class.__name__ in TAILORED

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TorchAttack) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(self.attack_class)

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self.options.items())
        return f"TorchAttack({self.attack_class.__name__}{options})"


class _Opaque(nn.Module):
    """Keeps torchattacks from switching the model's modes, and tells it the device."""

    def __init__(self, model: Classifier, device: torch.device) -> None:
        super().__init__()
        self.anchor = nn.Parameter(torch.empty(0, device=device))
        self.call = lambda x: model(x)

    def forward(self, x: Tensor) -> Tensor:
        return self.call(x)
