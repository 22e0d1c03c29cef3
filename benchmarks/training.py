"""`strategy.train`, beside torchattacks in a plugin and beside the matrix peak."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import torch
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from avalanche_robust.bridge.overrides import wrap
from avalanche_robust.bridge.scorer import Scorer
from avalanche_robust.experiments.protocol.benchmark import Images, make_benchmark
from avalanche_robust.experiments.protocol.config import Config
from avalanche_robust.experiments.schedule import ProgressBar
from avalanche_robust.fast.frozen import has_bf16
from avalanche_robust.plugins.adversarial import AdversarialTrainingPlugin
from avalanche_robust.plugins.boundary import BoundaryTrackingPlugin
from avalanche_robust.plugins.mixing import MixingPlugin
from avalanche_robust.plugins.recipe import find_plugins
from avalanche_robust.plugins.taba import TABAPlugin
from benchmarks import peers
from benchmarks.nets import CLASSES, NETS, SHAPE
from benchmarks.timing import OURS, PLAIN, TUNED, Row, race, seconds

PASSES = 17  # 7 steps forward and back to the input, and an update that costs 3
EPOCHS, FEWEST_STEPS = 2, 10
# On a GPU, decoding and capturing cost us a few epochs' worth, and the peers have no such cost.
GPU_EPOCHS, GPU_STEPS = {OURS: 12, PLAIN: 1, TUNED: 1}, 32
TRIAL_SECONDS = 1.5  # what one timed call would take at the matrix peak
OTHER_NETS = [
    ("slim ResNet-18", 10),
    ("slim ResNet-18", 256),
    ("VGG-11", 96),
    ("WideResNet-16-4", 32),
    ("ViT-Tiny/4", 32),
    ("pretrained ResNet-18 at 224", 16),
    ("resnet8", 128),
]
SMALL_NETS = [("tiny MLP", 10), ("tiny MLP", 512), ("small CNN", 64)]


def resnet(device: torch.device, rounds: int) -> Iterator[Row]:
    batch = 64 if device.type == "cpu" else 128
    for taba in (False, True):
        yield time_training("ResNet-18", batch, taba, device, rounds)


def other_nets(device: torch.device, rounds: int) -> Iterator[Row]:
    for net, batch in OTHER_NETS:
        yield time_training(net, batch, False, device, rounds)


def small_nets(device: torch.device, rounds: int) -> Iterator[Row]:
    for net, batch in SMALL_NETS:
        yield time_training(net, batch, False, device, rounds)
    yield time_training("small CNN", 64, True, device, rounds)


def time_training(net: str, batch: int, taba: bool, device: torch.device, rounds: int) -> Row:
    """Random images with crop and flip. A first, short stage warms up and gives TABA a teacher."""
    flops = batch * (PASSES * 1.5 + 1.5 if taba else PASSES) * _forward_flops(net)
    steps = min(math.ceil(TRIAL_SECONDS * matrix_peak(device) / flops / EPOCHS), 8000 // batch, 100)
    steps, epochs = max(steps, FEWEST_STEPS // EPOCHS), dict.fromkeys(GPU_EPOCHS, EPOCHS)
    if device.type == "cuda":
        steps, epochs = GPU_STEPS, GPU_EPOCHS
    first, second = _two_stages(batch, steps * batch)
    strategies = {}
    for stack in (OURS, PLAIN, TUNED):
        torch.manual_seed(0)
        model = peers.Tuned(NETS[net](), device) if stack == TUNED else NETS[net]()
        strategies[stack] = _naive(model, _plugin(stack, taba), batch, device)
        strategies[stack].train(first)
        strategies[stack].train_epochs = epochs[stack]
    spent: list[float] = []
    examinations: list[float] = []
    original = Scorer.examine

    def examine(*arguments: Any, **options: Any) -> None:
        examinations.append(seconds(partial(original, *arguments, **options)))

    with _bookkeeping_timed(strategies[OURS], spent), patch.object(Scorer, "examine", examine):
        times = race({k: partial(s.train, second) for k, s in strategies.items()}, rounds)
    times[OURS] -= min(examinations)  # once for an experience, however many steps that has
    a_step = {stack: times[stack] / epochs[stack] / steps for stack in times}
    note = f"{epochs[OURS] * steps} steps; {flops / a_step[OURS] / matrix_peak(device):.0%} of peak"
    note += f"; examination {min(examinations):.2f} s"
    if taba:
        note += f"; bookkeeping {sum(spent) / rounds / times[OURS]:.1%}"
    return Row(
        f"A step of {'TABA' if taba else 'PGD training'}, {net}, batch {batch}", a_step, note
    )


@cache
def matrix_peak(device: torch.device) -> float:
    """Operations a second in large 1x1 convolutions, at the precision that the fast path uses."""
    dtype = torch.bfloat16 if has_bf16(device) else torch.float32
    width, rows = (512, 64) if device.type == "cpu" else (8192, 32)
    x, weight = (
        torch.randn(shape, device=device).to(dtype, memory_format=torch.channels_last)
        for shape in ((rows, width, 16, 16), (width, width, 1, 1))
    )
    best = min(seconds(lambda: torch.conv2d(x, weight)) for _ in range(30))
    return 2 * x.numel() * width / best


def _plugin(stack: str, taba: bool) -> Any:
    if stack != OURS:
        return peers.PeerTABA(CLASSES) if taba else peers.PeerAdversarialTraining()
    return TABAPlugin(mem_size=0) if taba else AdversarialTrainingPlugin()


def _naive(model: nn.Module, plugin: Any, batch: int, device: torch.device) -> Any:
    return Naive(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.001, momentum=0.9),
        train_mb_size=batch,
        device=device,
        plugins=[plugin],
        evaluator=EvaluationPlugin(loggers=[ProgressBar(shown=False)]),
    )


def _two_stages(*sizes: int) -> Any:
    half = CLASSES // 2
    y = torch.cat([torch.arange(size) % half + stage * half for stage, size in enumerate(sizes)])
    images = Images(torch.randint(256, (len(y), *SHAPE), dtype=torch.uint8), y)
    return make_benchmark(Config(stages=2, augment="crop-flip"), images, images).train_stream


def _forward_flops(net: str) -> int:
    with FlopCounterMode(display=False) as counter:
        NETS[net]().eval()(torch.zeros(1, *SHAPE))
    return counter.get_total_flops()


def _bookkeeping_timed(strategy: Any, spent: list[float]) -> ExitStack:
    """Host time in tracking, drawing and mixing; on a GPU the kernels run on unseen."""

    def timed(method: Callable[..., Any], *arguments: Any) -> Any:
        results = []
        spent.append(seconds(lambda: results.append(method(*arguments)), wait=False))
        return results[0]

    stack = ExitStack()
    for part in find_plugins(strategy, (BoundaryTrackingPlugin, MixingPlugin)):
        for name in ("extra_rows", "observe", "end_epoch"):
            stack.enter_context(wrap(part, name, timed))
    return stack
