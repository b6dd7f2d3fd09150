import random

import pytest

from petreid.sweep.packing import Packing, Variant, choose_packing, simulate_packing

CONTEXT_GB = 0.5


@pytest.fixture(autouse=True)
def fixed_context_size(monkeypatch):
    monkeypatch.setattr("petreid.sweep.packing.CUDA_CONTEXT_GB", CONTEXT_GB)


def make_variants(memory_gb, gpu_seconds, host_seconds):
    """Full recomputation saves 60% of the memory, and adds a third to the GPU's time."""
    return [
        Variant(fraction, memory_gb * (1 - 0.6 * fraction), gpu_seconds * (1 + fraction / 3), host_seconds)
        for fraction in (0, 0.25, 0.5, 0.75, 1)
    ]


@pytest.mark.parametrize(
    ("memory_gb", "gpu_seconds", "host_seconds", "worker_count", "recompute"),
    [
        (3, 100, 1, 1, 0),  # There is no gap to fill.
        (3, 10, 10, 3, 0.5),
        (3, 20, 5, 2, 0),
        (4, 20, 8, 2, 0.25),
        (7, 20, 4, 1, 0),  # Recomputation would cost more than the gaps.
    ],
)
def test_choose_packing_recomputes_only_where_the_overlap_repays_it(
    memory_gb, gpu_seconds, host_seconds, worker_count, recompute
):
    variants = make_variants(memory_gb, gpu_seconds, host_seconds)
    packing = choose_packing([variants] * 12, budget_gb=8, max_worker_count=8)
    assert (packing.worker_count, packing.select_variant(variants).recompute) == (worker_count, recompute)


def test_choose_packing_runs_a_small_trial_beside_a_large_one():
    large, small = make_variants(5, 20, 8), make_variants(1.9, 20, 8)
    packing = choose_packing([large] * 4 + [small] * 4, budget_gb=8, max_worker_count=2)
    assert packing.concurrency == (2, 2)
    assert packing.select_variant(large).recompute == packing.select_variant(small).recompute == 0


@pytest.mark.parametrize("seed", range(20))
def test_chosen_packing_is_between_the_gpu_time_and_sequential_execution(seed):
    rng = random.Random(seed)
    trials = [
        make_variants(rng.uniform(0.5, 12), rng.uniform(0, 30), rng.uniform(2, 9)) for _ in range(rng.randint(1, 30))
    ]
    packing, sequential = choose_packing(trials, 8, 4), simulate_packing(trials, Packing(8, 1))
    alone = [sequential.select_variant(variants) for variants in trials]
    assert sequential.seconds == pytest.approx(sum(variant.gpu_seconds + variant.host_seconds for variant in alone))
    assert sum(variants[0].gpu_seconds for variants in trials) <= packing.seconds <= sequential.seconds
    assert all(packing.select_variant(variants).memory_gb <= 8 - CONTEXT_GB for variants in trials)
    assert packing.headroom >= 1
