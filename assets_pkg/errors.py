"""The exceptions and warnings that lora-atlas raises for conditions other than bugs."""


class InputError(ValueError):
    """Invalid user input. The message names the file or parameter, the value found and the remedy."""


class ValidationError(InputError):
    """Input that fails a blocking asset check.

    Args:
        message: The text shown to the user.
        check_name: The check that the build records as failed.
    """

    def __init__(self, message: str, check_name: str = "readable") -> None:
        super().__init__(message)
        self.check_name = check_name


class NonFiniteError(InputError):
    """A computed Gram matrix contains NaN or infinity."""


class SourceChangedError(InputError):
    """A source file changed after it was listed or hashed."""


class NotApplicableError(ValueError):
    """The requested result is undefined for this zoo. A build records the asset as absent, with this reason."""


class ConvergenceWarning(UserWarning):
    """An iterative algorithm reached its iteration limit before its tolerance."""
