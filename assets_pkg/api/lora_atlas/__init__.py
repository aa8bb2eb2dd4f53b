"""The exact Gram, PCA and factor analysis of a zoo of LoRA adapters."""

# The wheel installs this directory as the top-level package `lora_atlas`.
from assets_pkg.api.public import *  # noqa: F403
from assets_pkg.api.public import __all__ as __all__
