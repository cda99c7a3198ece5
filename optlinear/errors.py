"""The exceptions that optlinear raises. Each is also the built-in that a caller would expect."""


class OptlinearError(Exception):
    """Base class of every optlinear error."""


class ConfigError(OptlinearError, ValueError):
    """A setting or argument is wrong, or cannot be honoured."""


class NotOursError(ConfigError):
    """A PEFT config asks for something that only stock PEFT does."""


class CheckpointError(OptlinearError, ValueError):
    """A stored model or adapter is damaged, incomplete or does not fit the model."""


class NotOursFileError(CheckpointError, NotOursError):
    """A stored adapter needs something that only stock PEFT does."""


class NonFiniteError(CheckpointError):
    """A weight holds NaN or infinity."""


class OffloadError(OptlinearError, OSError):
    """A file in `offload_dir` cannot be written, as when its disk is full."""


class StateError(OptlinearError, RuntimeError):
    """The call is not possible in the model's present state."""


class UnsupportedError(OptlinearError, NotImplementedError):
    """The model, checkpoint or library version needs something that optlinear does not implement."""


class DistributedError(OptlinearError, RuntimeError):
    """Another rank failed, is absent, or disagrees with this one."""
