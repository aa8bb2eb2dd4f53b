"""The low-rank roots of the modules' input moments, which define the `activation` metric."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import xxhash

from assets_pkg._utils.arrays import Array
from assets_pkg._utils.formatting import format_count, format_truncated_list
from assets_pkg._utils.hashing import compute_digest
from assets_pkg.errors import InputError


@dataclass(frozen=True)
class InputRoots:
    """For each module, a matrix L with LLᵀ ≈ E[xxᵀ], where x is the module's input in the base model.

    Attributes:
        roots: (d_in, k) float32, by module name. A root is zero if its module never ran or is unsupported.
        unsupported_reasons: Why a module's input cannot be measured, by module name.
    """

    roots: dict[str, Array]
    unsupported_reasons: dict[str, str] = field(default_factory=dict)

    @cached_property
    def digest(self) -> str:
        """A hash of the roots, under which their inner products are cached."""
        return compute_digest(
            [
                (name, root.shape, xxhash.xxh3_64_hexdigest(np.ascontiguousarray(root).data))
                for name, root in sorted(self.roots.items())
            ]
        )

    def list_unused_modules(self, module_names: Collection[str]) -> list[str]:
        """Return those of `module_names` whose root is zero."""
        return [name for name in module_names if not self.roots[name].any()]

    def validate_modules(self, module_names: Collection[str]) -> list[str]:
        """Return a warning if some of `module_names` never ran, and so do not count.

        Raises:
            InputError: If one of them is unsupported, or none ran.
        """
        if unsupported_names := [name for name in module_names if name in self.unsupported_reasons]:
            raise InputError(
                f"The activation metric cannot measure the input of {format_count(len(unsupported_names), 'module')}: "
                f"{unsupported_names[0]} {self.unsupported_reasons[unsupported_names[0]]}. Check `base_model`, leave "
                f"out {format_truncated_list(unsupported_names, 3)} with `exclude_modules`, or use --metric output."
            )
        unused_names = self.list_unused_modules(module_names)
        if not unused_names:
            return []
        message = (
            f"The base model gave no input to {format_count(len(unused_names), 'module')} on the text "
            f"({format_truncated_list(unused_names, 3)})"
        )
        if len(unused_names) == len(module_names):
            raise InputError(f"{message}; expected at least one analysed module to run. Use --metric output.")
        return [f"{message}, so the activation metric ignores their updates."]
