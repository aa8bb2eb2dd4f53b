"""Compute a linear combination of adapters, in memory or as files."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral
from pathlib import Path

from assets_pkg._utils.arrays import Array
from assets_pkg.compute.executor import ShardExecutor
from assets_pkg.compute.merge_task import ShardFactors, merge_shard
from assets_pkg.compute.sharding import ModuleCost, compute_module_usage
from assets_pkg.compute.zoo import Zoo
from assets_pkg.errors import InputError
from assets_pkg.io.adapter import DenseModule, LoraModule, Module
from assets_pkg.io.adapter_writer import FLOAT32_BYTES, AdapterWriter
from assets_pkg.io.export_template import can_hold_lora, create_export_template
from assets_pkg.kernels.merge import LowRankFactors, convert_to_float32
from assets_pkg.operations.zoo_alignment import select_summed_modules

DEFAULT_DENSE_RANK = 64


@dataclass(frozen=True)
class ModuleRanks:
    """The rank at which each module of a sum is computed.

    Attributes:
        limits: As for `merge_shard`: None for an exact sum, and 0 for a tensor that a LoRA cannot hold.
        written: The rank of the factors, for each module that a LoRA can hold.
        costs: The cost of each module.
        default_rank: The rank of the dense modules, if there are any and no rank was requested. Otherwise 0.
    """

    limits: dict[str, int | None]
    written: dict[str, int]
    costs: dict[str, ModuleCost]
    default_rank: int

    @property
    def has_exact_modules(self) -> bool:
        """Whether some module has no rank limit."""
        return None in self.limits.values()

    @property
    def needs_measurement(self) -> bool:
        """Whether some module is truncated or omitted, so that the factors may have less than the sum's norm."""
        return any(limit is not None for limit in self.limits.values())

    @property
    def truncated_count(self) -> int:
        """The number of modules that are written with a rank limit."""
        return sum(map(bool, self.limits.values()))


@dataclass(frozen=True)
class ExportPlan:
    """The modules and ranks of a linear combination of adapters.

    Attributes:
        zoo: The adapters to combine.
        ranks: The rank of each of their modules.
        writer: Writes the result in the zoo's format.
    """

    zoo: Zoo
    ranks: ModuleRanks
    writer: AdapterWriter


@dataclass
class SquaredNorms:
    """The orthogonal parts of a sum, by their squared Frobenius norms.

    Attributes:
        retained: That of the factors.
        truncated: That of what a rank limit discarded.
        omitted: That of each changed tensor that a LoRA cannot hold.
    """

    retained: float = 0.0
    truncated: float = 0.0
    omitted: dict[str, float] = field(default_factory=dict)

    @property
    def total(self) -> float:
        """The squared norm of the whole sum."""
        return self.retained + self.truncated + sum(self.omitted.values())

    def multiply(self, multiplier: float) -> SquaredNorms:
        """Return the parts of a multiple of the sum."""
        square = multiplier**2
        omitted = {name: square * value for name, value in self.omitted.items()}
        return SquaredNorms(square * self.retained, square * self.truncated, omitted)


def validate_rank(rank: object) -> int | None:
    """Return the argument `rank` as an int or None. Raise InputError if it is neither None nor a positive integer."""
    if rank is None:
        return None
    if not (isinstance(rank, Integral) and int(rank) >= 1):
        raise InputError(f"--rank cannot be {rank!r}; expected an integer >= 1. Omit it for an exact sum of LoRAs.")
    return int(rank)


def choose_ranks(zoo: Zoo, rank: int | None) -> ModuleRanks:
    """Return the rank of every module of `zoo`.

    Args:
        zoo: The adapters to combine, without a module filter.
        rank: The rank of the approximation, which is lowered to the most that any module needs. With None, a sum of
            LoRAs is exact, and any other module gets DEFAULT_DENSE_RANK or the largest rank of a LoRA.

    Raises:
        InputError: If a LoRA can hold none of the modules.
    """
    usages = compute_module_usage(zoo.adapters)
    variants: dict[str, list[Module]] = defaultdict(list)
    for layout in {adapter.layout for adapter in zoo.adapters}:
        for name, module in layout.modules.items():
            variants[name].append(module)
    dense_names = {name for name, modules in variants.items() if any(isinstance(item, DenseModule) for item in modules)}
    max_ranks = {
        name: min(
            usage.example.d_in, usage.example.d_out, usage.example.d_in if name in dense_names else usage.rank_sum
        )
        for name, usage in usages.items()
        if any(map(can_hold_lora, variants[name]))
    }
    if not max_ranks:
        raise InputError(
            f"A LoRA can hold none of the changed tensors, such as {min(usages)}; expected the weight of a linear, "
            "convolution or embedding layer. Select other modules or adapters."
        )
    default_rank = 0
    if rank is not None:
        rank = min(rank, max(max_ranks.values()))
    elif dense_ranks := [max_ranks[name] for name in dense_names & max_ranks.keys()]:
        lora_ranks = [item.rank for modules in variants.values() for item in modules if isinstance(item, LoraModule)]
        default_rank = min(max([DEFAULT_DENSE_RANK, *lora_ranks]), max(dense_ranks))

    limits: dict[str, int | None] = dict.fromkeys(usages, 0)
    limits |= {name: rank or (default_rank if name in dense_names else None) for name in max_ranks}
    written = {name: limits[name] or usages[name].rank_sum for name in max_ranks}
    costs = {}
    for name, usage in usages.items():
        module = usage.example
        max_rank = max_ranks[name] if limits[name] else 0
        flops = 2 * max_rank * (usage.rank_sum + max_rank) * max(module.d_in, module.d_out) * module.expert_count
        result_bytes = FLOAT32_BYTES * written.get(name, 0) * module.expert_count * (module.d_in + module.d_out)
        costs[name] = ModuleCost(usage.byte_count, flops, result_bytes)
    return ModuleRanks(limits, written, costs, default_rank)


def plan_export(zoo: Zoo, rank: int | None, all_module_names: Sequence[str] = (), base_model: str = "") -> ExportPlan:
    """Return the plan to combine the selected modules of `zoo`.

    Args:
        zoo: The adapters to combine.
        rank: As for `choose_ranks`.
        all_module_names: The modules of the whole zoo, if `zoo` is a part of it.
        base_model: As for `create_export_template`.
    """
    zoo = select_summed_modules(zoo)
    ranks = choose_ranks(zoo, rank)
    template = create_export_template(zoo.adapters, list(ranks.written), base_model)
    writer = AdapterWriter.from_aligned_layout(template, ranks.written).add_missing_experts(all_module_names)
    return ExportPlan(zoo, ranks, writer)


def write_merged_adapter(
    executor: ShardExecutor, plan: ExportPlan, coefficients: Array, directory: Path, *, measures_norm: bool = False
) -> SquaredNorms:
    """Write Σ c_i ΔW_i one shard at a time. The result's `retained` is 0 unless `measures_norm`."""
    norms = SquaredNorms()
    with _run_merge_pass(executor, plan.zoo, plan.ranks, coefficients, measures_norm) as shard_results:
        write_factors(plan, _iterate_factors(shard_results, norms), directory)
    return norms


def write_factors(
    plan: ExportPlan, factors: Iterable[tuple[str, LowRankFactors]], directory: Path, multiplier: float = 1.0
) -> None:
    """Write a multiple of the named factors, which have the ranks of `plan`."""

    def iterate_tensors() -> Iterator[tuple[str, Array, Array]]:
        for name, pair in factors:
            scaled = pair if multiplier == 1 else convert_to_float32(pair.multiply(multiplier), name)
            yield name, scaled.lora_a, scaled.lora_b

    plan.writer.write_files(directory, iterate_tensors())


def compute_merged_factors(
    executor: ShardExecutor, zoo: Zoo, coefficients: Array, rank: int | None = None, *, measures_norm: bool = False
) -> tuple[dict[str, LowRankFactors], SquaredNorms]:
    """Like `write_merged_adapter`, but return the float32 factors, of scale 1, by the zoo's module name."""
    zoo = select_summed_modules(zoo)
    norms = SquaredNorms()
    with _run_merge_pass(executor, zoo, choose_ranks(zoo, rank), coefficients, measures_norm) as shard_results:
        return dict(sorted(_iterate_factors(shard_results, norms))), norms


def add_tied_factors(zoo: Zoo, factors: Mapping[str, LowRankFactors]) -> dict[str, LowRankFactors]:
    """Return `factors` with those of each output layer that shares an embedding's update."""
    tied_factors = {
        module.tied_module: factors[name].transpose()
        for layout in {adapter.layout for adapter in zoo.adapters}
        for name, module in layout.modules.items()
        if module.tied_module and name in factors
    }
    return tied_factors | dict(factors)


def _run_merge_pass(
    executor: ShardExecutor, zoo: Zoo, ranks: ModuleRanks, coefficients: Array, measures_norm: bool
) -> AbstractContextManager[Iterator[ShardFactors]]:
    task = partial(merge_shard, coefficients=coefficients, ranks=ranks.limits, measures_norm=measures_norm)
    return executor.run_pass("Export", task, zoo.adapters, ranks.costs, zoo.signatures)


def _iterate_factors(
    shard_results: Iterator[ShardFactors], norms: SquaredNorms
) -> Iterator[tuple[str, LowRankFactors]]:
    """Yield the factors of each module that a LoRA can hold, and add every module to `norms`."""
    for shard_result in shard_results:
        norms.retained += shard_result.squared_norm
        for module_name, factors in zip(shard_result.modules, shard_result.factors, strict=True):
            if factors.rank:
                norms.truncated += factors.truncation_error
                yield module_name, factors
            elif factors.truncation_error:
                norms.omitted[module_name] = factors.truncation_error
