"""lora-atlas. Modal imports this package on its workers, so nothing is imported here."""

__version__ = "0.2.0"
