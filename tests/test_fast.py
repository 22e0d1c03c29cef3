from dataclasses import replace

import pytest
import torch
import torchvision
from avalanche.models import MTSlimResNet18, SlimResNet18
from torch import nn
from torch.nn.functional import pad, scaled_dot_product_attention
from torchvision import transforms
from torchvision.transforms import v2

from avalanche_robust.bridge.resident import ResidentLoader, resident
from avalanche_robust.bridge.scorer import Scorer
from avalanche_robust.fast import batch_inner, frozen
from avalanche_robust.fast.attention import PlainAttention
from avalanche_robust.fast.augment import CropAndFlip
from avalanche_robust.fast.folding import foldable_pairs
from avalanche_robust.fast.frozen import FastPath, FrozenModel, Shortcuts
from avalanche_robust.method.pixels import PixelScale
from benchmarks.nets import NETS

import toy


def worn(model):
    """In eval mode, with BatchNorm layers that do something."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            for tensor in (module.weight, module.bias, module.running_mean, module.running_var):
                tensor.data.uniform_(0.5, 1.5)
    return model.eval()


class Odd(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.conv, self.norm, self.run = nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3), run
        self.block = nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3))

    def forward(self, x):
        return self.run(self, x).mean((2, 3))


def hooked():
    model = Odd(lambda m, x: m.norm(m.conv(x)))
    model.conv.register_forward_hook(lambda module, inputs, output: output.tanh())
    return model


MODELS = {
    "resnet": (lambda: torchvision.models.resnet18(num_classes=4), 20),
    "slim": (lambda: SlimResNet18(4), 20),
    "multi-head": (lambda: Scorer(MTSlimResNet18(4), PixelScale()), 20),
    "output used twice": (lambda: Odd(lambda m, x: m.norm(h := m.conv(x)) + h), 0),
    "layer used twice": (lambda: Odd(lambda m, x: m.norm(m.conv(m.conv(x)))), 0),
    "branch": (lambda: Odd(lambda m, x: m.block(m.norm(m.conv(x)) if x.sum() > 0 else x)), 1),
    "hook": (hooked, 0),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_folded_copy_computes_the_model_and_its_gradient(name, monkeypatch):
    monkeypatch.setattr(frozen, "has_bf16", lambda device: False)
    make, folds = MODELS[name]
    model, x = worn(make()), torch.rand(3, 3, 32, 32, requires_grad=True)
    if name == "multi-head":
        model.net.linear.masking = False
    copy = FastPath().freeze(model, x)
    assert len(copy.shortcuts.folds) == folds
    outputs = copy(x), model(x)
    torch.testing.assert_close(*outputs, rtol=1e-3, atol=1e-3)
    ours, theirs = (torch.autograd.grad(output.sum(), x)[0] for output in outputs)
    assert (ours - theirs).norm() < 0.02 * theirs.norm()


def test_a_fold_that_changes_the_output_is_dropped_once_it_shows(monkeypatch):
    monkeypatch.setattr(frozen, "has_bf16", lambda device: False)
    # The branch hides from the tracer that the block's convolution is also called alone.
    model = Odd(lambda m, x: m.block(x) + m.block[0](x) if x.sum() > 0 else x).eval()
    fast_path, x = FastPath(), torch.rand(3, 3, 8, 8)
    assert fast_path.freeze(model, x).shortcuts.folds
    worn(model)
    copies = [fast_path.freeze(model, x) for _ in range(16)]
    assert not copies[-1].shortcuts.folds
    torch.testing.assert_close(copies[-1](x), model(x))


def test_a_model_that_views_its_activations_goes_on_without_channels_last():
    model = Odd(lambda m, x: m.block(x).view(len(x), 6, -1, 1)).eval()
    shortcuts = FastPath().freeze(model, torch.rand(3, 3, 8, 8)).shortcuts
    assert shortcuts.folds and not shortcuts.channels_last


@pytest.mark.parametrize(("width", "stride"), [(1, 2), (2, 2), (2, 3), (3, 4), (4, 4), (1, 1)])
def test_weights_that_meet_only_padding_get_no_gradient(width, stride):
    convolution = nn.Conv2d(48, 48, 5, stride, padding=2)
    model, x = nn.Sequential(convolution, nn.Flatten()).eval(), torch.rand(8, 48, 4, width)
    (expected,) = torch.autograd.grad(model(x).sum(), convolution.weight)
    shortcuts = FastPath().shortcuts_for(model, x)
    assert shortcuts.bf16 == (frozen.has_bf16(x.device) and width >= stride)
    (found,) = torch.autograd.grad(shortcuts.run(model, x).sum(), convolution.weight)
    torch.testing.assert_close(found, expected, atol=0.1, rtol=0.02)


def test_bf16_stays_close_and_its_exact_twin_is_the_model():
    model, x = worn(toy.Net()), toy.digits()[0]
    copy = FrozenModel(model, Shortcuts(foldable_pairs(model), channels_last=True, bf16=True))
    assert copy(x).dtype == torch.float32
    assert 0 < (copy(x) - model(x)).abs().max() < 0.02
    assert torch.equal(copy.exact(x), model(x))
    torch.testing.assert_close(copy.precise(x), model(x))
    assert all(p.dtype == torch.float32 and p.requires_grad for p in model.parameters())


def test_a_new_copy_has_the_new_weights_and_the_grown_head():
    model, x, fast_path = worn(toy.Net()), toy.digits()[0], FastPath()
    fast_path.freeze(model, x)
    worn(model).classifier = nn.Linear(16, 9)
    torch.testing.assert_close(fast_path.freeze(model, x)(x), model(x), atol=0.02, rtol=0)


def test_each_image_gets_its_own_crop_and_flip():
    image = torch.rand(2, 5, 6)
    padded = pad(image, [1] * 4, value=-3)
    crops = [padded[:, i : i + 5, j : j + 6] for i in range(3) for j in range(3)]
    possible = torch.stack(crops + [crop.flip(2) for crop in crops])
    batch = CropAndFlip(1, 0.5)(image.expand(1800, 2, 5, 6), torch.tensor(-3.0))
    matches = (batch[:, None] == possible).flatten(2).all(dim=2)
    assert (matches.sum(dim=1) == 1).all() and matches.sum(dim=0).min() > 65


def loader_for(train_transform):
    strategy = toy.strategy()
    strategy.experience = toy.benchmark(2, train_transform=train_transform).train_stream[0]
    strategy.train_dataset_adaptation()
    strategy.make_train_dataloader()
    return strategy.dataloader


@pytest.mark.parametrize("kit", [transforms, v2])
def test_the_resident_loader_draws_the_images_that_the_strategys_loader_draws(kit):
    steps = [kit.RandomCrop(8, padding=1), kit.RandomHorizontalFlip(), toy.NORMALIZE]
    slow = loader_for(kit.Compose(steps))
    fast = resident(slow, torch.device("cpu"))
    assert isinstance(fast, ResidentLoader) and len(fast) == len(slow)

    def drawn(loader):
        rows = (row for _ in range(180) for batch in loader for row in zip(*batch, strict=True))
        return {(*(x * 100).round().flatten().tolist(), int(y), int(task)) for x, y, task in rows}

    assert drawn(fast) == drawn(slow)


@pytest.mark.parametrize(
    "steps",
    [
        [transforms.ColorJitter(0.5), toy.NORMALIZE],
        [transforms.Lambda(lambda x: x), toy.NORMALIZE],
        [toy.NORMALIZE, transforms.RandomCrop(8, padding=1)],
        [transforms.RandomCrop(8, padding=1, padding_mode="reflect"), toy.NORMALIZE],
        [transforms.RandomCrop(6), toy.NORMALIZE],
        [transforms.Normalize([0.1], [0.9])],
    ],
)
def test_any_other_transform_keeps_the_strategys_loader(steps):
    loader = loader_for(transforms.Compose(steps))
    assert resident(loader, torch.device("cpu")) is loader


@pytest.mark.parametrize("name", ["ResNet-18", "slim ResNet-18", "VGG-11"])
def test_the_batch_innermost_order_computes_what_channels_last_does(name):
    model, x = NETS[name]().eval(), torch.rand(3, 3, 32, 32, requires_grad=True)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.running_var.uniform_(0.8, 1.2), module.running_mean.uniform_(-0.1, 0.1)
    shortcuts = Shortcuts(foldable_pairs(model), channels_last=True, bf16=True)
    outputs = [FrozenModel(model, replace(shortcuts, batch_inner=on))(x) for on in (True, False)]
    ours, theirs = (torch.autograd.grad(output[:, 0].sum(), x)[0] for output in outputs)
    assert (outputs[0] - outputs[1]).abs().max() < 0.03 * outputs[1].abs().max()
    assert torch.cosine_similarity(ours.flatten(1), theirs.flatten(1)).min() > 0.9


def test_one_convolution_in_the_batch_innermost_order_is_exact():
    conv = nn.Conv2d(3, 4, (3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2))
    x, weights = torch.rand(5, 3, 7, 6, requires_grad=True), torch.rand(5, 4, 4, 8)
    expected = conv(x)
    batch_inner.convert(conv)
    found = conv(x)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, weights) for y in (found, expected)))


@pytest.mark.parametrize("size", [(4, 4), (7, 5), (9, 12)])
@pytest.mark.parametrize(
    "make_pool",
    [
        lambda: nn.AvgPool2d(2),
        lambda: nn.AvgPool2d(3, 2, padding=1, ceil_mode=True, count_include_pad=False),
        lambda: nn.AdaptiveAvgPool2d(1),
        lambda: nn.AdaptiveAvgPool2d((3, 2)),
        lambda: nn.MaxPool2d(3, 2, padding=1),
    ],
)
def test_pooling_in_the_batch_innermost_order_is_exact(make_pool, size):
    pool, x = make_pool(), torch.rand(5, 3, *size, requires_grad=True)
    expected = pool(x)
    batch_inner.convert(pool)
    found, weights = pool(batch_inner.arrange(x)), torch.rand_like(expected)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, weights) for y in (found, expected)))


def test_the_copy_cannot_write_to_the_models_buffers():
    def counting(model, x):
        model.calls += 1
        return model.block(x)

    model = Odd(counting).eval()
    model.register_buffer("calls", torch.zeros(()))
    x = torch.rand(3, 3, 8, 8)
    FastPath().freeze(model, x)(x)
    assert model.calls == 0


@pytest.mark.parametrize(
    ("options", "is_written_out"),
    [
        ({}, True),
        ({"scale": 0.7, "attn_mask": None, "dropout_p": 0.0}, True),
        ({"is_causal": True}, False),
        ({"attn_mask": torch.eye(5, dtype=torch.bool)}, False),
    ],
)
def test_plain_attention_equals_the_fused_kernel(options, is_written_out):
    inputs = [torch.randn(2, 3, 5, 4, requires_grad=True) for _ in range(3)]
    expected = scaled_dot_product_attention(*inputs, **options)
    with PlainAttention() as attention:
        found = scaled_dot_product_attention(*inputs, **options)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, found) for y in (found, expected)))
    assert attention.was_used == is_written_out


def test_torchs_own_transformer_gets_plain_attention(monkeypatch):
    monkeypatch.setattr(frozen, "has_bf16", lambda device: True)
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, x = nn.Sequential(layer, nn.Flatten(), nn.Linear(40, 3)).eval(), torch.rand(4, 5, 8)
    copy = FastPath().freeze(model, x)
    assert copy.shortcuts.attention
    torch.testing.assert_close(copy(x), model(x), atol=0.03, rtol=0)
