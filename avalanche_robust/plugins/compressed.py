"""A memory of compressed images."""

from math import prod
from typing import Any

from avalanche_robust.bridge.originals import Mould, without_transforms
from avalanche_robust.method.codec import INDEX_BYTES, Codec, Packed
from avalanche_robust.method.herding import quotas
from avalanche_robust.method.rows import ClassKey
from avalanche_robust.plugins.buffer import HerdingBuffer, checked_size


class CompressedBuffer(HerdingBuffer):
    """The bytes of `max_size` raw images, filled with WebP images: about six times as many.

    It holds the images as they are before the dataset's transforms, and nothing else of the data.
    Each class gets an equal share of the bytes, and no image is ever compressed twice.

    Args:
        max_size: Its budget, in raw images of one byte for each value.
        quality: WebP's, from 0 to 100.
        options: As for `HerdingBuffer`.
    """

    def __init__(self, max_size: int, quality: int = 85, **options: Any) -> None:
        if not 0 <= quality <= 100:
            raise ValueError(f"quality is {quality}; WebP's goes from 0 to 100.")
        self.quality = quality
        super().__init__(max_size, **options)

    @property
    def nbytes(self) -> int:
        """How many bytes it holds."""
        return sum(images.nbytes for images, _ in self._classes.values())

    def clear(self) -> None:
        super().clear()
        self._classes: dict[ClassKey, tuple[Packed, list[int]]] = {}  # with their task labels

    def update_from_dataset(self, agent: Any, dataset: Any) -> None:
        originals, held = without_transforms(dataset), len(self.buffer)
        if not held:
            self._codec = Codec.of(originals[0][0], self.quality)
        self._mould = Mould.of(dataset)
        tasks = getattr(dataset, "targets_task_labels", [0] * len(dataset))
        data, candidates, arrivals = self._candidates(agent, dataset)
        most = prod(self._codec.shape) + INDEX_BYTES
        wanted = {key: self._classes[key][0].nbytes for key in self._classes}
        wanted |= {key: most * len(candidates[key]) for key in arrivals}
        for key, budget in self._budgets(wanted).items():
            if key in arrivals:
                order = self.priorities(agent, data.subset(candidates[key]), len(candidates[key]))
                chosen = [candidates[key][i] for i in order]
                codes = (
                    self._rows.code(i) if i < held else self._codec.encode(originals[i - held][0])
                    for i in chosen
                )
                own_tasks = [
                    self._rows.task(i) if i < held else int(tasks[i - held]) for i in chosen
                ]
                self._classes[key] = Packed.of(codes, budget), own_tasks
        self._shrink(self._budgets(wanted))

    def resize(self, strategy: Any, new_size: int) -> None:
        self.max_size = checked_size(new_size)
        if self._classes:
            self._shrink(
                self._budgets({k: images.nbytes for k, (images, _) in self._classes.items()})
            )

    def _budgets(self, wanted: dict[ClassKey, int]) -> dict[ClassKey, int]:
        total = self.capacity(len(wanted)) * prod(self._codec.shape)
        return dict(zip(wanted, quotas(total, list(wanted.values())), strict=True))

    def _shrink(self, budgets: dict[ClassKey, int]) -> None:
        self.positions, count = {}, 0
        for key, (images, tasks) in self._classes.items():
            images = Packed.of(images, budgets[key])  # type: ignore[arg-type]
            self._classes[key] = images, tasks[: len(images)]
            self.positions[key] = range(count, count := count + len(images))
        self._rows = _Decoded(self._codec, dict(self._classes))
        labels = [label for (_, label), (images, _) in self._classes.items() for _ in images.ends]
        tasks = [task for _, tasks in self._classes.values() for task in tasks]
        self.buffer = self._mould.filled(self._rows, labels, tasks)


class _Decoded:
    """Rows of (image, label), each decoded when it is asked for."""

    def __init__(self, codec: Codec, classes: dict[ClassKey, tuple[Packed, list[int]]]) -> None:
        self.codec, self.classes = codec, classes

    def __len__(self) -> int:
        return sum(len(images) for images, _ in self.classes.values())

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.codec.decode(self.code(index)), self._find(index)[0][1]

    def code(self, index: int) -> bytes:
        key, place = self._find(index)
        return self.classes[key][0][place]

    def task(self, index: int) -> int:
        key, place = self._find(index)
        return self.classes[key][1][place]

    def _find(self, index: int) -> tuple[ClassKey, int]:
        for key, (images, _) in self.classes.items():
            if index < len(images):
                return key, index
            index -= len(images)
        raise IndexError(index)
