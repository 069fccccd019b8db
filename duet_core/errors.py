"""The exceptions that the project raises on purpose."""


class DuetError(Exception):
    """Base of every error whose message is meant for the user."""


class DataError(DuetError, ValueError):
    """A table or array cannot be used as given."""


class ConfigError(DuetError, ValueError):
    """A setting or argument is invalid, or contradicts another."""


class ModelFileError(DuetError):
    """A checkpoint, ONNX file or engine is missing, damaged, foreign or too new."""


class BackendError(DuetError, RuntimeError):
    """A library or device is missing, or it failed."""


class ParityError(DuetError):
    """A model does not give the forecasts that it should."""


class OutputError(DuetError, OSError):
    """A file could not be written. Whatever was there before is untouched."""
