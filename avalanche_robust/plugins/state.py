"""How plugins are pickled: as their settings and what they have learnt, with a version."""

from typing import Any, ClassVar

VERSION = 2  # state without a version is version 1, which release 0.3.0 and earlier wrote


class Versioned:
    transient: ClassVar[tuple[str, ...]] = ()  # attributes that are None again after loading

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(self.transient) | {"state_version": VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if (version := state.pop("state_version", 1)) > VERSION:
            raise ValueError(
                f"This {type(self).__name__} was saved in version {version} of its state, and "
                f"this release reads up to {VERSION}. Upgrade avalanche-robust."
            )
        if version == 1:
            self._upgrade(state)
        vars(self).update(state | dict.fromkeys(self.transient))

    def _upgrade(self, state: dict[str, Any]) -> None:
        """Turn a state of version 1 into one of today's."""
