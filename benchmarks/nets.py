"""The networks that are timed, for 32x32 colour images."""

from collections.abc import Callable

import timm
from avalanche.models import SimpleMLP, SlimResNet18
from torch import Tensor, nn
from torchvision.models import vgg

from avalanche_robust.experiments.models.backbones import find_model
from avalanche_robust.experiments.models.nets import resnet8, resnet18, small_cnn

SHAPE = (3, 32, 32)
CLASSES = 10


class WideBlock(nn.Module):
    """Pre-activation, so only one of its two BatchNorm layers can be folded."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.activate = nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU(inplace=True))
        self.residual = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(inplace=True),
            nn.Conv2d(outputs, outputs, 3, padding=1, bias=False),
        )
        self.project = (
            None if inputs == outputs else nn.Conv2d(inputs, outputs, 1, stride, bias=False)
        )

    def forward(self, x: Tensor) -> Tensor:
        activated = self.activate(x)
        return self.residual(activated) + (self.project(activated) if self.project else x)


def wide_resnet_16_4() -> nn.Module:
    blocks = [(16, 64, 1), (64, 64, 1), (64, 128, 2), (128, 128, 1), (128, 256, 2), (256, 256, 1)]
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1, bias=False),
        *(WideBlock(*block) for block in blocks),
        nn.BatchNorm2d(256),
        nn.ReLU(inplace=True),
        nn.AvgPool2d(8),
        nn.Flatten(),
        nn.Linear(256, CLASSES),
    )


def _headed(features: nn.Module, width: int = 512) -> nn.Module:
    return nn.Sequential(features, nn.Flatten(), nn.Linear(width, CLASSES))


NETS: dict[str, Callable[[], nn.Module]] = {
    "ResNet-18": lambda: _headed(resnet18(SHAPE)),
    "slim ResNet-18": lambda: SlimResNet18(CLASSES),
    "VGG-11": lambda: _headed(vgg.make_layers(vgg.cfgs["A"], batch_norm=True)),
    "WideResNet-16-4": wide_resnet_16_4,
    "ViT-Tiny/4": lambda: timm.create_model(
        "vit_tiny_patch16_224", img_size=32, patch_size=4, num_classes=CLASSES
    ),
    "pretrained ResNet-18 at 224": lambda: _headed(find_model("timm:resnet18.a1_in1k")(SHAPE)),
    "resnet8": lambda: _headed(resnet8(SHAPE), 1280),
    "small CNN": lambda: _headed(small_cnn(SHAPE)),
    "tiny MLP": lambda: SimpleMLP(CLASSES, input_size=3 * 32 * 32, hidden_size=16, drop_rate=0),
}
