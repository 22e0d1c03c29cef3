"""The memory of the paper's Boundary Exemplar baseline."""

from typing import Any

from avalanche_robust.attacks.threat import Attack
from avalanche_robust.plugins.adversarial import clean_batches
from avalanche_robust.plugins.buffer import HerdingBuffer


class BoundaryExemplarBuffer(HerdingBuffer):
    """Herded, except that `share` of each class's list are samples misclassified under attack.

    The two kinds are interleaved, so that the share holds as the quota shrinks.
    """

    def __init__(
        self, max_size: int, attack: Attack, share: float = 0.5, per_class: bool = False
    ) -> None:
        super().__init__(max_size, per_class=per_class)
        if not 0 <= share <= 1:
            raise ValueError(f"share is {share}; it must lie in [0, 1].")
        self.attack = attack
        self.share = share

    def priorities(self, agent: Any, samples: Any, count: int) -> list[int]:
        herded = super().priorities(agent, samples, count)
        boundary = self._fooled(agent, samples.eval())
        order: dict[int, None] = {}
        for place in range(count):
            boundarys_turn = int((place + 1) * self.share) > int(place * self.share)
            candidates = boundary + herded if boundarys_turn else herded
            order[next(index for index in candidates if index not in order)] = None
        return list(order)

    def _fooled(self, strategy: Any, samples: Any) -> list[int]:
        verdicts: list[bool] = []
        for model, x, y in clean_batches(strategy, samples):
            verdicts += (model(self.attack(model, x, y)).argmax(dim=1) != y).tolist()
        return [index for index, fooled in enumerate(verdicts) if fooled]
