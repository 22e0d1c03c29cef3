"""Winograd's convolution beside PyTorch's own."""

import pytest
import torch
from torch import nn
from torch.nn.functional import conv2d
from torch.utils.checkpoint import checkpoint

from avalanche_robust.fast import frozen, winograd
from avalanche_robust.fast.frozen import FastPath


@pytest.fixture
def calls(monkeypatch):
    """The names of the functions that ran, on a processor taken to have only AVX2."""
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    monkeypatch.setattr(frozen, "has_bf16", lambda device: False)
    names = []

    def noted(function):
        return lambda *args: names.append(function.__name__) or function(*args)

    for function in (winograd.convolve, winograd.transformed):
        monkeypatch.setattr(winograd, function.__name__, noted(function))
    return names


def wide(**options):
    return nn.Conv2d(128, 128, **{"kernel_size": 3, "padding": 1, **options})


def net(*layers):
    return nn.Sequential(*layers, nn.Tanh(), nn.Flatten()).eval()


def assert_same(found, expected, inputs):
    slope = torch.randn_like(expected)
    pairs = zip(
        *((y, *torch.autograd.grad(y, inputs, slope)) for y in (found, expected)), strict=True
    )
    for ours, theirs in pairs:
        assert (ours - theirs).norm() <= 1e-4 * theirs.norm()


@pytest.mark.parametrize("size", [(4, 4), (8, 8), (7, 14), (16, 11), (1, 5)])
def test_it_is_the_convolution_and_has_its_gradients(size):
    x, weight, bias = inputs = [
        torch.randn(shape, requires_grad=True) for shape in [(3, 5, *size), (6, 5, 3, 3), (6,)]
    ]
    found = winograd.convolve(x, winograd.transformed(weight), bias)
    assert_same(found, conv2d(x, weight, bias, padding=1), inputs)


def test_a_frozen_copy_transforms_its_kernels_once(calls):
    model, x = net(wide(), nn.BatchNorm2d(128)), torch.rand(32, 128, 4, 4, requires_grad=True)
    copy = FastPath().freeze(model, x)
    for _ in range(2):
        assert_same(copy(x), model(x), [x])
    assert torch.equal(copy.exact(x), model(x))
    assert calls == ["transformed", "convolve", "convolve"]


def test_training_follows_the_weights_as_they_change(calls):
    model, x = net(wide()), torch.rand(32, 128, 4, 4)
    shortcuts = FastPath().shortcuts_for(model, x)
    for _ in range(2):
        assert_same(shortcuts.run(model, x), model(x), list(model.parameters()))
        model[0].reset_parameters()
    assert calls.count("convolve") == 2


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


@pytest.mark.parametrize(
    "make_layer",
    [
        lambda: wide(stride=2),
        lambda: wide(padding=0),
        lambda: wide(padding="same"),
        lambda: wide(dilation=2),
        lambda: wide(groups=2),
        lambda: wide(padding_mode="reflect"),
        lambda: wide(kernel_size=(3, 1)),
        lambda: Checkpointed(wide(), nn.Tanh()),
    ],
)
def test_other_convolutions_are_left_alone(make_layer, calls):
    model, x = net(wide(), make_layer()), torch.rand(32, 128, 4, 4)
    shortcuts = FastPath().shortcuts_for(model, x)
    assert_same(shortcuts.run(model, x), model(x), list(model.parameters()))
    assert calls.count("convolve") == 1


def test_a_compiled_model_trains(calls):
    model, x = net(wide()), torch.rand(32, 128, 4, 4)
    compiled = torch.compile(model, backend="eager")
    shortcuts = FastPath().shortcuts_for(compiled, x)
    assert_same(shortcuts.run(compiled, x), model(x), list(model.parameters()))


def test_plain_fp32_has_none(calls):
    model, x = net(wide()), torch.rand(32, 128, 4, 4)
    assert torch.equal(FastPath(enabled=False).freeze(model, x)(x), model(x)) and not calls


def test_a_processor_with_avx512_has_none(calls, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    assert not FastPath().shortcuts_for(net(wide()), torch.rand(32, 128, 4, 4)).winograd
