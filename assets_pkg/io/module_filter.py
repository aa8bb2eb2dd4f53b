"""Select a part of the network by globs over module names."""

from __future__ import annotations  # for Python 3.12, which evaluates annotations eagerly

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from assets_pkg._utils.formatting import format_truncated_list
from assets_pkg.errors import InputError
from assets_pkg.io.module_names import get_module_kind


@dataclass(frozen=True)
class ModuleFilter:
    """The settings `modules` and `exclude_modules`. The default selects every module."""

    include: Sequence[str] = ()
    exclude: Sequence[str] = ()

    @property
    def is_active(self) -> bool:
        """Whether there is any glob."""
        return bool(self.include or self.exclude)

    def select_names(self, module_names: Sequence[str]) -> list[str]:
        """Return the names that match a glob in `include`, if there is one, and none in `exclude`."""
        return [
            name
            for name in module_names
            if (not self.include or any(_matches_glob(name, glob) for glob in self.include))
            and not any(_matches_glob(name, glob) for glob in self.exclude)
        ]

    def validate_globs(self, module_names: Sequence[str]) -> None:
        """Raise InputError if a glob matches none of a zoo's modules, or the globs together select none."""
        for setting, globs in (("modules", self.include), ("exclude_modules", self.exclude)):
            for glob in globs:
                if not any(_matches_glob(name, glob) for name in module_names):
                    kinds = format_truncated_list(dict.fromkeys(map(get_module_kind, module_names)), 10)
                    raise InputError(
                        f"The glob {glob!r} in `{setting}` matches no module. The zoo's modules have names like "
                        f"{module_names[0]}, of the types {kinds}. Correct the glob, or remove it."
                    )
        if not self.select_names(module_names):
            raise InputError("`exclude_modules` excludes every selected module. Remove one of its globs.")


def _matches_glob(module_name: str, glob: str) -> bool:
    """A glob may match any run of whole components, so `q_proj` and `layers.3` need no wildcard."""
    return fnmatchcase(f".{module_name}.", f"*.{glob}.*")
