"""The exceptions that optlinear raises. Each is also the built-in that a caller would expect."""


class OptlinearError(Exception):
    """The base class of every error that optlinear raises."""


class ConfigError(OptlinearError, ValueError):
    """A setting or argument is wrong, or cannot be honoured. It is also a `ValueError`."""


class NotOursError(ConfigError):
    """A PEFT config asks for something that only stock PEFT does."""


class CheckpointError(OptlinearError, ValueError):
    """A stored model or adapter is damaged, incomplete or does not fit. It is also a `ValueError`."""


class NotOursFileError(CheckpointError, NotOursError):
    """A stored adapter needs something that only stock PEFT does."""


class NonFiniteError(CheckpointError):
    """A weight holds NaN or infinity. It is also a `CheckpointError`."""


class OffloadError(OptlinearError, OSError):
    """A file in `offload_dir` cannot be written, as when its disk is full. It is also an `OSError`."""


class StateError(OptlinearError, RuntimeError):
    """The call is not possible in the model's present state. It is also a `RuntimeError`."""


class UnsupportedError(OptlinearError, NotImplementedError):
    """optlinear does not support this model, checkpoint or version. It is also a `NotImplementedError`."""


class DistributedError(OptlinearError, RuntimeError):
    """Another rank failed, is absent, or disagrees with this one. It is also a `RuntimeError`."""
