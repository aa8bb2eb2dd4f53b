"""The outcome of a data quality check."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CheckResult:
    """One evaluated check.

    Attributes:
        name: The check's public name, such as `no_duplicates`.
        passed: Whether the data passed.
        message: What was verified, or else what is wrong and the remedy.
    """

    name: str
    passed: bool
    message: str
