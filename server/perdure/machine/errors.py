"""The error for something that the user must set right on this machine."""


class SetupError(Exception):
    """Something perdure needs is missing or unusable. The message is one line: the cause and the remedy."""

    def __init__(self, message: str) -> None:
        # Causes are quoted from other programs, which may use several lines and terminal controls.
        printable = "".join(char if char.isprintable() else "\n" for char in message)
        super().__init__(" ".join(filter(None, map(str.strip, printable.split("\n")))))
