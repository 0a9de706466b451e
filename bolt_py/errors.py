"""The errors that bolt-py raises. Each message is one line that names its cause."""


class BoltError(Exception):
    """The base of every error that the package raises on purpose."""


class BadInputError(BoltError):
    """A file is missing, damaged, past a limit, or does not belong with the others."""


class UnsupportedError(BoltError):
    """A sound input that cannot be rewritten safely."""


class OutputError(BoltError):
    """An output file could not be written."""


class VerificationError(BoltError):
    """An optimized file does not match its input."""


class TrainingError(BoltError):
    """A training or measuring command failed, or never ran the binary."""
