"""The error that lists all that an examination found."""


class Unfit(ValueError, RuntimeError):
    """A model or its data would give a wrong result. `faults` says how, and what to do."""

    def __init__(self, *faults: str) -> None:
        super().__init__(*faults)
        self.faults = list(faults)

    def __str__(self) -> str:
        if len(self.faults) == 1:
            return self.faults[0]
        listed = (f"{number}. {fault}" for number, fault in enumerate(self.faults, start=1))
        return "\n".join([f"There are {len(self.faults)} faults:", *listed])
