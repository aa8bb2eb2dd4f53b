"""Decide whether adapters were trained on the same base model."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import combinations, product
from typing import NamedTuple

from assets_pkg.io.adapter import AdapterLayout
from assets_pkg.io.adapter_groups import NamesByLayout, format_groups, group_names_by_value
from assets_pkg.io.model_paths import ModelPath, is_same_location, parse_model_paths

FULL_HASH = "sha256"  # the only kind of hash in `base_model_hashes` that covers the whole file
LABEL_HASH_LENGTH = 12
MAX_SUGGESTED_LABELS = 20
DEFAULT_REVISION = "main"
COMMIT_PATTERN = re.compile(r"[0-9a-f]{7,40}")
RELEASE_NAME_PATTERN = re.compile(r"[-_](\d+x)?\d+(\.\d+)?[bm]([-_]|$)|^(distil)?gpt2(-(medium|large|xl))?$")


class _BaseModel(NamedTuple):
    path: ModelPath
    revision: str
    hashes: frozenset[tuple[str, str]]  # (kind, value)


def find_base_model_mismatch(names_by_layout: NamesByLayout, same_base_models: Sequence[str]) -> str | None:
    """Return a message if the adapters have different base models, and otherwise None.

    Args:
        names_by_layout: The adapters' names. Those that record no base model are skipped.
        same_base_models: Models that the user declares to have identical weights. Where the adapters have several
            versions of one name, each version is written as the message lists it: `name@revision` or `name@hash`.
    """
    labels = {
        layout: _format_label(layout) for layout in names_by_layout if layout.base_model or layout.base_model_hashes
    }
    paths = parse_model_paths({*(layout.base_model for layout in labels), *same_base_models})
    models_by_label = defaultdict(set)
    for layout, label in labels.items():
        hashes = frozenset(layout.base_model_hashes.items())
        models_by_label[label].add(_BaseModel(paths[layout.base_model], layout.base_model_revision, hashes))
    models = set().union(*models_by_label.values())

    declared_models = set()
    for entry in same_base_models:
        named_models = {model for model in models if is_same_location(model.path, paths[entry])}
        # A name that stands for several different models declares only the one that is spelled exactly so.
        is_unambiguous = _is_one_model(_group_identical_models(named_models, set()))
        declared_models |= named_models if is_unambiguous else set()
        declared_models |= models_by_label.get(entry, set())
    if _is_one_model(_group_identical_models(models, declared_models)):
        return None

    groups = group_names_by_value(names_by_layout, labels.items())
    suggestion = json.dumps(list(groups)[:MAX_SUGGESTED_LABELS], ensure_ascii=False)
    omitted_count = len(groups) - MAX_SUGGESTED_LABELS
    omitted_note = f", and add the other {omitted_count:,}" if omitted_count > 0 else ""
    return (
        f"They have different base models: {format_groups(groups)}. "
        f"If the models have the same weights, set `same_base_models = {suggestion}`{omitted_note}."
    )


def contradicts_base_model(recorded_name: str, location: str, same_base_models: Sequence[str]) -> bool:
    """Return whether the base that an adapter records and the one at `location` are named as different models.

    A local directory may have any name, so it counts only if that name is a release's, like `llama-3-8b` or `gpt2`.
    """
    paths = parse_model_paths({recorded_name, location, *same_base_models})
    pair = [paths[name]._replace(directories=()) for name in (recorded_name, location)]
    if not all(path.name and (not path.is_local or RELEASE_NAME_PATTERN.search(path.name)) for path in pair):
        return False
    is_declared = all(any(is_same_location(path, paths[entry]) for entry in same_base_models) for path in pair)
    return not is_declared and not is_same_location(*pair)


def _format_label(layout: AdapterLayout) -> str:
    """Return the base model's name, followed by `@` and its revision or abbreviated hash if it has one."""
    hashes = layout.base_model_hashes
    file_hash = hashes.get(FULL_HASH) or min(hashes.values(), default="")
    version = layout.base_model_revision or file_hash[:LABEL_HASH_LENGTH]
    return layout.base_model if version in ("", DEFAULT_REVISION) else f"{layout.base_model}@{version}"


def _group_identical_models(models: Iterable[_BaseModel], declared_models: set[_BaseModel]) -> list[set[_BaseModel]]:
    """Group the models that are identical whatever their names: by their full hash, or by the user's declaration."""
    models_by_identity: dict[object, set[_BaseModel]] = defaultdict(set)
    for model in models:
        models_by_identity[dict(model.hashes).get(FULL_HASH, model)].add(model)
    groups = [group for group in models_by_identity.values() if group.isdisjoint(declared_models)]
    declared_group = set().union(*(group for group in models_by_identity.values() if group & declared_models))
    return [*groups, declared_group] if declared_group else groups


def _is_one_model(groups: Collection[set[_BaseModel]]) -> bool:
    """Return whether every two groups match. Matching is not transitive: a name without a hash matches two hashes."""
    return all(
        any(_is_same_model(first, second) for first, second in product(*group_pair))
        for group_pair in combinations(groups, 2)
    )


def _is_same_model(first: _BaseModel, second: _BaseModel) -> bool:
    second_hashes = dict(second.hashes)
    if any(second_hashes.get(kind, value) != value for kind, value in first.hashes):
        return False
    if not first.path.name or not second.path.name:
        return True
    return is_same_location(first.path, second.path) and _is_same_revision(first, second)


def _is_same_revision(first: _BaseModel, second: _BaseModel) -> bool:
    revisions = [model.path.commit or model.revision or DEFAULT_REVISION for model in (first, second)]
    shorter, longer = sorted(revisions, key=len)
    if shorter == longer or (COMMIT_PATTERN.fullmatch(shorter) and longer.startswith(shorter)):
        return True
    # A snapshot in the Hub's cache may be that of the default branch.
    if DEFAULT_REVISION in revisions and (first.path.commit or second.path.commit):
        return True
    # A local copy of a Hub model may be of any revision.
    has_hub_model = bool(first.path.owner or second.path.owner)
    return has_hub_model and any(model.path.is_local and not model.revision for model in (first, second))
