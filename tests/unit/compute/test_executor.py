import inspect

import pytest

from assets_pkg.compute import tasks
from assets_pkg.compute.sharding import TARGET_SHARD_FLOPS, ModuleCost, partition_modules
from tests.helpers.factor_batches import open_zoo


def open_statistics_pass(executor, zoo, task=tasks.compute_shard_statistics):
    """Open a pass with one shard per module."""
    costs = dict.fromkeys(zoo.modules, ModuleCost(0, TARGET_SHARD_FLOPS, 0))
    return executor.run_pass("Test", task, zoo.adapters, costs, zoo.signatures)


def test_shards_have_even_cost():
    costs = {str(index): ModuleCost(0, 1e9 * (1 + index % 7), 0) for index in range(200)}
    loads = [sum(costs[name].flops for name in shard) for shard in partition_modules(costs, min_shard_count=16)]
    assert len(loads) == 16
    assert max(loads) < 1.05 * min(loads)


def test_early_exit_closes_engine_generator(zoo, monkeypatch):
    with open_zoo(zoo.directory) as (executor, hashed_zoo):
        generators = []
        map_tasks = executor.engine.map

        def record_generator(*arguments):
            generators.append(map_tasks(*arguments))
            return generators[-1]

        monkeypatch.setattr(executor.engine, "map", record_generator)
        with pytest.raises(KeyboardInterrupt), open_statistics_pass(executor, hashed_zoo) as results:
            next(results)
            raise KeyboardInterrupt
        assert [inspect.getgeneratorstate(generator) for generator in generators] == [inspect.GEN_CLOSED]


def test_each_local_pass_has_one_buffer_pool(zoo):
    pools = []

    def record_pool(shard):
        pools.append(shard.buffer_pool)
        return tasks.compute_shard_statistics(shard)

    with open_zoo(zoo.directory) as (executor, hashed_zoo):
        for pass_count in (1, 2):
            with open_statistics_pass(executor, hashed_zoo, record_pool) as results:
                assert len(list(results)) == len(hashed_zoo.modules)
            assert len(set(pools)) == pass_count
