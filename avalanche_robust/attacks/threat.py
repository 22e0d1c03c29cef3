"""What every attack shares: its signature, and the checks on what goes in and comes out."""

from collections.abc import Callable

import torch
from torch import Tensor

from avalanche_robust.attacks.norms import Ball

Classifier = Callable[[Tensor], Tensor]
Attack = Callable[[Classifier, Tensor, Tensor], Tensor]

ROUNDING = 1e-4  # undoing a normalisation moves a pixel by far less


def exact(model: Classifier) -> Classifier:
    """The model whose verdict counts: a low-precision copy names it in its `exact` attribute."""
    return getattr(model, "exact", model)


def precise(model: Classifier) -> Classifier:
    """A faster form of `exact(model)`, if there is one that differs only in the order of sums."""
    return getattr(model, "precise", exact(model))


def attack_name(attack: Attack) -> str:
    """The name that an attack has in metric keys."""
    return getattr(attack, "name", None) or getattr(attack, "__name__", type(attack).__name__)


def check_attack(attack: Attack) -> Attack:
    if isinstance(attack, type) or not callable(attack):
        raise TypeError(f"attack is {attack!r}; pass an attack object, such as PGD(eps=8/255).")
    if type(attack).__module__.startswith("torchattacks."):
        raise TypeError(
            "A torchattacks object is bound to one model and knows nothing of normalisation. "
            f"Pass TorchAttack(torchattacks.{type(attack).__name__}, ...) instead."
        )
    return attack


def check_pixels(x: Tensor) -> None:
    if not x.is_floating_point():
        raise TypeError(f"Inputs are {x.dtype}, but attacks need floats in [0, 1]. Divide by 255.")
    if x.numel() == 0:
        return
    low, high = (bound.item() for bound in torch.aminmax(x))
    if not -ROUNDING <= low <= high <= 1 + ROUNDING:
        raise ValueError(
            f"Inputs span [{low:.2f}, {high:.2f}], but an attack takes pixels in [0, 1]. "
            "Attack the images before they are normalised, and normalise inside the model."
        )


def declared_ball(attack: Attack) -> Ball | None:
    """The threat that an attack names in its `eps` and `norm` attributes, if it names both."""
    eps, norm = getattr(attack, "eps", None), getattr(attack, "norm", None)
    try:
        return Ball(eps, norm.lower() if isinstance(norm, str) else norm)  # type: ignore[arg-type]
    except TypeError, ValueError:
        return None


def is_tailored(attack: Attack) -> bool:
    """Whether an attack says that it is made for its model's randomness or false gradient."""
    return bool(getattr(attack, "tailored", False))


def checked_result(attack: Attack, model: Classifier, x: Tensor, y: Tensor) -> Tensor:
    """What any attack returns for a copy of `x`, if that is pixels within the attack's own eps."""
    with torch.enable_grad():
        x_adv = attack(model, x.clone(), y)
    if not isinstance(x_adv, Tensor) or x_adv.shape != x.shape:
        raise TypeError(f"An attack must return a tensor of its input's shape, {tuple(x.shape)}.")
    low, high = (bound.item() for bound in torch.aminmax(x_adv.detach()))
    if not -ROUNDING <= low <= high <= 1 + ROUNDING:
        raise ValueError(
            f"The attack returned values in [{low:.2f}, {high:.2f}]. It is handed pixels in "
            "[0, 1] and must return pixels: end it with clamp(0, 1)."
        )
    x_adv = x_adv.detach()
    if ball := declared_ball(attack):
        excess = (ball.projection(x)(x_adv.clone()) - x_adv).abs().max().item()
        if excess > ROUNDING:
            raise ValueError(
                f"{attack_name(attack)} says that its eps is {ball.eps:g} in {ball.norm}, but it "
                f"moved a pixel {excess:.3g} beyond that. Project its result, or mend its eps."
            )
    return x_adv
