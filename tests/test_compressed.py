"""The compressed memory, beside Pillow's own WebP and a count of its bytes."""

import io
import pickle

import numpy as np
import pytest
import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.training.plugins import ReplayPlugin
from PIL import Image
from torch import nn
from torch.utils.data import Dataset
from torchvision import transforms

from avalanche_robust import PGD, BestPlugin, CompressedBuffer, Unfit

import toy

SIDE, RAW = 32, 3 * 32 * 32
NORMALIZE = transforms.Normalize([0.5] * 3, [0.25] * 3)
FORMS = {
    "pil": (Image.fromarray, [transforms.ToTensor()]),
    "numpy": (lambda pixels: pixels, [transforms.ToTensor()]),
    "uint8": (
        lambda p: torch.tensor(p).permute(2, 0, 1),
        [transforms.ConvertImageDtype(torch.float)],
    ),
    "float": (transforms.functional.to_tensor, []),
}


class Pictures(Dataset):
    """Smooth ones, which compress about as photographs do."""

    def __init__(self, form, transform=None):
        coarse = np.random.default_rng(0).integers(0, 256, (240, 4, 4, 3), dtype="uint8")
        self.pixels = np.stack([Image.fromarray(each).resize((SIDE, SIDE)) for each in coarse])
        self.targets, self.form, self.transform = [i % 6 for i in range(240)], form, transform

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        image = self.form(self.pixels[index])
        return self.transform(image) if self.transform else image, self.targets[index]


def through_webp(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "WEBP", quality=85, method=6)
    return transforms.functional.to_tensor(Image.open(file))


def trained(plugin, form="pil", stream=None, resize=()):
    make, to_tensor = FORMS[form]
    data = Pictures(make, transforms.Compose(to_tensor))
    steps = transforms.Compose([*resize, NORMALIZE])
    crops = transforms.Compose([transforms.RandomCrop(SIDE, 2), steps])
    options = {"shuffle": False, "train_transform": crops, "eval_transform": steps}
    stream = stream or nc_benchmark(data, data, 3, task_labels=False, **options).train_stream
    model = nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(48, 6))
    return toy.trained(plugin, model=model, stream=stream, train_mb_size=32), data


@pytest.mark.parametrize("form", FORMS)
def test_it_holds_each_original_compressed_once_within_the_same_bytes(form):
    buffer = CompressedBuffer(12)
    _, data = trained(BestPlugin(PGD(steps=1), storage_policy=buffer), form)
    assert len(buffer.buffer) > 4 * 12 and 0.85 * 12 * RAW < buffer.nbytes <= 12 * RAW
    assert len(pickle.dumps(buffer)) < 12 * RAW + 6000
    expected = NORMALIZE(torch.stack([through_webp(pixels) for pixels in data.pixels]))
    for x, y, task in buffer.buffer.eval():
        (index,) = ((expected - x).abs().amax((1, 2, 3)) < 1e-5).nonzero()
        assert (y, task) == (index % 6, 0)
    assert len({buffer.buffer.train()[0][0].sum().item() for _ in range(20)}) > 5


def test_its_budget_is_in_the_datas_own_pixels_and_it_serves_avalanches_replay():
    buffer = CompressedBuffer(2, per_class=True)
    trained(ReplayPlugin(2, storage_policy=buffer), resize=[transforms.Resize(64)])
    assert buffer.nbytes <= 12 * RAW and buffer.buffer[0][0].shape == (3, 64, 64)
    assert min(map(len, buffer.positions.values())) >= 8
    kept = buffer.buffer.eval()[0][0]
    buffer.resize(None, 1)
    assert buffer.nbytes <= 6 * RAW and torch.equal(buffer.buffer.eval()[0][0], kept)


@pytest.mark.parametrize("tasks", [False, True])
def test_classes_that_come_back_and_images_too_small_to_gain(tasks):
    stream = toy.benchmark(change=lambda x: (x * 255).round() / 255, task_labels=tasks).train_stream
    buffer = CompressedBuffer(26)
    toy.trained(BestPlugin(PGD(steps=1), storage_policy=buffer), stream=[*stream, stream[0]])
    originals = {tuple(row[0].flatten().tolist()) for each in stream for row in each.dataset}
    assert len(buffer.buffer) == 24
    assert all(task == tasks * (y // 2) for _, y, task in buffer.buffer)
    assert all(tuple(row[0].flatten().tolist()) in originals for row in buffer.buffer)


def test_data_that_are_no_pictures_are_refused():
    stream = toy.benchmark(transform=None, change=toy.NORMALIZE).train_stream
    with pytest.raises(Unfit, match="grey or RGB images"):
        toy.trained(ReplayPlugin(9, storage_policy=CompressedBuffer(9)), stream=stream)
