"""The exception and warning types of the package."""

from enum import StrEnum, auto


class InputError(ValueError):
    """An invalid argument or invalid data. The message names the argument and its value."""


class WarningCode(StrEnum):
    """The cause of a `FitWarning`. Unlike the message, it is stable between releases."""

    NOT_CONVERGED = auto()
    REDUNDANT_MODE = auto()
    INDISTINGUISHABLE_MODE = auto()
    UNDERDETERMINED_MODE = auto()
    LARGEST_SIZE_CHOSEN = auto()
    SENSOR_NOISE = auto()
    MISSING_INPUT_LAG = auto()
    FEEDTHROUGH = auto()
    MISSING_OUTPUT_LAG = auto()
    MISSING_STATES = auto()
    DRIFT = auto()
    SIGNAL_DEPENDENT_SWITCHING = auto()
    HEAVY_TAILS = auto()
    AUTOCORRELATED_RESIDUALS = auto()
    OUTLIERS = auto()
    COLLINEAR = auto()
    UNUSED_RECORD = auto()
    UNIDENTIFIED_PARAMETERS = auto()
    VARIANCE_FLOOR = auto()
    DIVERGED_SAMPLES = auto()


class FitWarning(UserWarning):
    """A diagnostic about a fit or a forecast. A fit also keeps the message in ``fit.warnings``.

    Attributes
    ----------
    code : WarningCode or None
        The cause, for programs that filter or branch on warnings.
    """

    def __init__(self, message: str, code: WarningCode | None = None) -> None:
        super().__init__(message)
        self.code = code
