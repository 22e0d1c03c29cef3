"""python -m benchmarks.collapse"""

import torch
import tyro
from torch import nn
from torch.nn.functional import cross_entropy
from torchvision.transforms.functional import convert_image_dtype

from avalanche_robust import PGD, AutoAttack, MarginAttack, robust_report
from avalanche_robust.experiments import load_data


def collapse(eps: float = 0.3, steps: int = 1500) -> None:
    """Train on the digits with a one-step attack, until the net only fools that attack."""
    torch.manual_seed(0)
    data, one_step = load_data("digits"), PGD(eps, steps=1)
    x, y = convert_image_dtype(data.x_train), data.y_train
    layers = nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
    model = nn.Sequential(nn.Flatten(), *layers)
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    for batch in torch.randint(len(x), (steps, 64)):
        optimizer.zero_grad()
        cross_entropy(model(one_step(model, x[batch], y[batch])), y[batch]).backward()
        optimizer.step()

    attacks: dict = {"PGD-1": one_step, "PGD-7": PGD(eps)}
    attacks |= {"MarginAttack": MarginAttack(eps), "AutoAttack": AutoAttack(eps)}
    found = robust_report(model, [(convert_image_dtype(data.x_test), data.y_test)], attacks)
    print(f"{len(data.y_test)} images: clean {found.clean:.1%}")
    for name, share in found.by_attack.items():
        print(f"{name} {share:.1%}")


if __name__ == "__main__":
    tyro.cli(collapse)
