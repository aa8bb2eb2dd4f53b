"""Adapters with known content hashes, under which their results are cached."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from assets_pkg._utils.arrays import Array
from assets_pkg._utils.formatting import format_truncated_list
from assets_pkg.compute.adapter_index import AdapterIndex
from assets_pkg.compute.executor import ShardExecutor, SourceSignatures
from assets_pkg.compute.input_roots import InputRoots
from assets_pkg.compute.sharding import compute_module_usage
from assets_pkg.compute.statistics import compute_identities, raise_if_unreadable
from assets_pkg.errors import SourceChangedError
from assets_pkg.io.adapter import Adapter
from assets_pkg.io.module_filter import ModuleFilter
from assets_pkg.metrics import Metric


@dataclass(frozen=True)
class Zoo:
    """n hashed adapters.

    Attributes:
        adapters: Their names, files and layouts.
        content_hashes: A hash of each adapter's factors, shapes, scales and module names.
        norms: (n,) The Frobenius norm of each update.
        signatures: The signatures that the files had when they were hashed.
        module_filter: The part of the network that is analysed. The hashes and `norms` cover the whole.
        input_roots: What the `activation` metric needs. Every other metric ignores it.
        pair_count_while_hashing: The number of inner products that the pass that hashed the adapters also computed.
    """

    adapters: list[Adapter]
    content_hashes: list[str]
    norms: Array
    signatures: SourceSignatures
    module_filter: ModuleFilter = field(default_factory=ModuleFilter)
    input_roots: InputRoots | None = None
    pair_count_while_hashing: int = 0

    @property
    def names(self) -> tuple[str, ...]:
        """The adapter names."""
        return tuple(adapter.name for adapter in self.adapters)

    @cached_property
    def modules(self) -> list[str]:
        """The sorted names of the modules that any adapter has, and that `module_filter` selects."""
        return self.module_filter.select_names(list(compute_module_usage(self.adapters)))

    def filter_modules(self, module_filter: ModuleFilter) -> Self:
        """Return the zoo restricted to a part of the network. Raise InputError if a glob matches no module."""
        module_filter.validate_globs(list(compute_module_usage(self.adapters)))
        return replace(self, module_filter=module_filter)

    def attach_input_roots(self, input_roots: InputRoots | None) -> Self:
        """Return the zoo with the roots that its `activation` products use."""
        return replace(self, input_roots=input_roots)

    def get_roots_digest(self, metric: Metric) -> str:
        """Return the part of a cache key that identifies the roots, or "" if `metric` uses none."""
        return self.input_roots.digest if self.input_roots and metric == "activation" else ""

    def concatenate(self, other: Self) -> Self:
        """Return a zoo of these adapters followed by those of `other`."""
        return replace(
            self,
            adapters=self.adapters + other.adapters,
            content_hashes=self.content_hashes + other.content_hashes,
            norms=np.concatenate([self.norms, other.norms]),
            signatures={**self.signatures, **other.signatures},
            input_roots=self.input_roots or other.input_roots,
        )

    def select(self, indices: Sequence[int]) -> Self:
        """Return the adapters at `indices`, in that order."""
        return replace(
            self,
            adapters=[self.adapters[index] for index in indices],
            content_hashes=[self.content_hashes[index] for index in indices],
            norms=self.norms[list(indices)],
        )

    def select_by_name(self, names: Sequence[str]) -> Self:
        """Return the adapters called `names`, in that order."""
        indices = {name: index for index, name in enumerate(self.names)}
        return self.select([indices[name] for name in names])


def hash_adapters(executor: ShardExecutor, index: AdapterIndex) -> Zoo:
    """Add content hashes and norms to `index`, reading the weights only of adapters that are new or changed.

    Raises:
        ValidationError: If an adapter contains NaN or infinite values.
    """
    identities_by_key, errors = compute_identities(executor, index.adapters, index.identity_keys, index.signatures)
    raise_if_unreadable(", ".join(index.signatures), errors)
    identities = [identities_by_key[key] for key in index.identity_keys]
    content_hashes = [identity.content_hash for identity in identities]
    norms = np.array([identity.norm for identity in identities])
    return Zoo(index.adapters, content_hashes, norms, index.signatures)


def verify_content_hashes(zoo: Zoo, expected: Mapping[str, str], *, source: str, remedy: str) -> Zoo:
    """Return the adapters in `expected`, in its order.

    Args:
        zoo: The adapters as they are now.
        expected: The content hash that each adapter must have, by name.
        source: The location of the adapters, for the error message.
        remedy: The end of the error message.

    Raises:
        SourceChangedError: If an adapter in `expected` is missing from `zoo`, or has another content hash.
    """
    current_hashes = dict(zip(zoo.names, zoo.content_hashes, strict=True))
    changed_names = [name for name, content_hash in expected.items() if current_hashes.get(name) != content_hash]
    if changed_names:
        raise SourceChangedError(
            f"{format_truncated_list(changed_names)} in {source} changed or disappeared after being hashed. {remedy}"
        )
    return zoo.select_by_name(list(expected))
