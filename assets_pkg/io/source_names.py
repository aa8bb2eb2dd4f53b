"""Tell apart the adapters that have the same name in several sources of one zoo."""

import posixpath
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from glob import escape

from assets_pkg.errors import InputError
from assets_pkg.io.discovery import WEIGHTS_SUFFIXES, get_run_name, is_selected
from resources.engines.base import MODAL_SCHEME
from resources.engines.hub import COMMIT_PATTERN, is_hub_address, parse_hub_address

SHORT_COMMIT_LENGTH = 7


@dataclass(frozen=True)
class SourceNaming:
    """Maps the names that a source's adapters have on their own to their names in the zoo.

    Attributes:
        root_name: The name of an adapter that is the whole source.
        qualifier: The shortest end of the location that no other source has, or "" if there is no other source.
        clashing_runs: The run names that another source has too.
        names: All of the source's own names, if any clashes.
    """

    root_name: str
    qualifier: str = ""
    clashing_runs: frozenset[str] = frozenset()
    names: tuple[str, ...] = ()

    def qualify_name(self, name: str) -> str:
        """Return the name in the zoo. The checkpoints of a run are qualified along with it."""
        if not self.clashing_runs or get_run_name(name) not in self.clashing_runs:
            return name
        return self.qualifier if name == self.root_name else f"{self.qualifier}/{name}"

    def convert_globs(self, globs: Sequence[str]) -> list[str]:
        """Return globs over the source's own names, for globs over those, the names in the zoo or `qualifier/name`."""
        converted_globs = list(globs)
        if not self.qualifier:
            return converted_globs
        for glob in globs:
            if f"{glob}/".startswith(f"{self.qualifier}/"):
                converted_globs.append(glob.removeprefix(self.qualifier).strip("/") or "*")
            else:
                converted_globs += [
                    escape(name)
                    for name in self.names
                    if is_selected(self.qualify_name(name), [glob], ()) and not is_selected(name, [glob], ())
                ]
        return converted_globs


def build_namings(
    locations: Sequence[str], root_names: Sequence[str], names_by_source: Sequence[Iterable[str]]
) -> list[SourceNaming]:
    """Return the naming of each of several sources. It does not depend on their order.

    Args:
        locations: The sources.
        root_names: The name of an adapter that is the whole of each source.
        names_by_source: The names of each source's adapters, selected or not, so that a selection renames nothing.

    Raises:
        InputError: If one source is inside another.
    """
    _validate_disjoint(locations)
    name_lists = [tuple(names) for names in names_by_source]
    run_sets = [set(map(get_run_name, names)) for names in name_lists]
    source_counts = Counter(run for runs in run_sets for run in runs)
    qualifier_lists = [_list_qualifiers(location) for location in locations]
    qualifier_counts = Counter(qualifier for qualifiers in qualifier_lists for qualifier in set(qualifiers))
    namings = []
    for root_name, names, runs, qualifiers in zip(root_names, name_lists, run_sets, qualifier_lists, strict=True):
        qualifier = next((item for item in qualifiers if qualifier_counts[item] == 1), qualifiers[-1])
        clashing_runs = frozenset(run for run in runs if source_counts[run] > 1)
        namings.append(SourceNaming(root_name, qualifier, clashing_runs, names if clashing_runs else ()))
    return namings


def _list_qualifiers(location: str) -> list[str]:
    """Return the ends of `location`, shortest first. A Hub revision appears only after those without it."""
    if location.lower().endswith(WEIGHTS_SUFFIXES):
        location = posixpath.splitext(location)[0]
    if not is_hub_address(location):
        return _list_suffixes(location.removeprefix(MODAL_SCHEME))
    repository, revision, path = parse_hub_address(location)
    revision = revision[:SHORT_COMMIT_LENGTH] if COMMIT_PATTERN.fullmatch(revision) else revision.replace("/", "-")
    suffixes = _list_suffixes(f"{repository}/{path}")
    return suffixes + [item for item in _list_suffixes(f"{repository}@{revision}/{path}") if item not in suffixes]


def _list_suffixes(path: str) -> list[str]:
    components = path.strip("/").split("/")
    return ["/".join(components[-count:]) for count in range(1, len(components) + 1)]


def _validate_disjoint(locations: Sequence[str]) -> None:
    location_set = set(locations)
    for location in locations:
        parent = location
        while parent := parent.rpartition("/")[0]:
            if parent in location_set:
                raise InputError(
                    f"The source {location} is inside the source {parent}, so its adapters would be read twice. "
                    "Remove one of them from the list."
                )
