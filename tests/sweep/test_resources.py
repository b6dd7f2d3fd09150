import re

import pytest

from petreid import InputError
from petreid.config.hardware import Machine
from petreid.sweep.options import Options
from petreid.sweep.packing import CUDA_CONTEXT_GB
from petreid.sweep.resources import ResourceAllocator
from tests import harness
from tests.sweep.machines import CONSUMER_FLOP_RATE, H100_FLOP_RATE, make_gpu, make_gpu_allocator, plan_paper_trials


@pytest.fixture(autouse=True)
def no_inherited_threads(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


@pytest.fixture(scope="module")
def trial(pets):
    return harness.plan_test_trial(pets)


def get_single_trial_thread_count(trial, **options):
    allocator = ResourceAllocator([Machine(16, 64, False)], Options(**options))
    allocator.divide_cpus([trial], 1)
    return allocator.plan_devices([trial])[trial.job.trial].threads


def get_worker_counts(allocator):
    return {device.gpu.name: device.packing.worker_count for device in allocator.devices}


@pytest.mark.parametrize("overrides", [{}, *({"dve.weight": 0.2, "dve.block": block} for block in (0, 3, 9, 11))])
def test_two_paper_trials_run_at_once_in_8_gb(overrides):
    trials = plan_paper_trials([overrides | {"seed": seed} for seed in range(4)])
    allocator = make_gpu_allocator([make_gpu(79)], gpu_memory=8, gpus_per_trial=0.5)
    allocations = allocator.plan_devices(trials)
    assert allocator.devices[0].packing.concurrency == (2, 2)
    assert [resources.gpu_gb for resources in allocations.values()] == [4 - CUDA_CONTEXT_GB] * 4


def test_allocator_shares_a_gpu_only_where_that_is_faster():
    trials = plan_paper_trials([{"dve.weight": 0.2, "dve.block": 6, "seed": seed} for seed in range(6)])
    roomy, tight = (make_gpu_allocator([make_gpu(gb, flop_rate=H100_FLOP_RATE)]) for gb in (79, 8))
    slow = make_gpu_allocator([make_gpu(79, flop_rate=CONSUMER_FLOP_RATE)])
    for allocator in (roomy, tight, slow):
        assert {resources.recompute for resources in allocator.plan_devices(trials).values()} == {0}
    assert get_worker_counts(roomy)["gpu"] > 1
    assert get_worker_counts(tight) == get_worker_counts(slow) == {"gpu": 1}


def test_trial_recomputes_only_as_many_blocks_as_it_must():
    (trial,) = plan_paper_trials([{"dve.weight": 0.2, "dve.block": 9}])
    fractions = [
        make_gpu_allocator([make_gpu(free_gb)]).plan_devices([trial])[trial.job.trial].recompute
        for free_gb in (12, 6, 5, 4)
    ]
    assert 0 == fractions[0] < fractions[1] < fractions[2] < fractions[3] <= 1


def test_host_memory_limits_the_workers_of_a_gpu(pets):
    trials = [harness.plan_test_trial(pets, {"seed": seed}) for seed in range(8)]
    counts = []
    for host_memory_gb in (10, 64):
        allocator = make_gpu_allocator([make_gpu(79)], host_memory_gb=host_memory_gb)
        allocator.plan_devices(trials)
        counts.append(get_worker_counts(allocator)["gpu"])
    assert counts == [2, 8]


def test_full_gpu_does_not_block_a_free_one():
    allocator = make_gpu_allocator([make_gpu(0.9, "full"), make_gpu(78, "free")])
    allocations = allocator.plan_devices(plan_paper_trials([{"seed": seed} for seed in range(4)]))
    assert len(allocations) == 4
    assert get_worker_counts(allocator)["full"] == 0 < get_worker_counts(allocator)["free"]


def test_each_gpu_has_its_own_budget():
    allocator = make_gpu_allocator([make_gpu(5.9, "GTX 1060", bf16=False), make_gpu(23.5, "RTX 4090")])
    points = [{"dve.weight": 0.2, "dve.block": 9, "seed": seed, "precision": "fp16"} for seed in range(4)]
    trial = (trials := plan_paper_trials(points))[0]
    allocator.plan_devices(trials)
    large, small = (allocator.allocate_resources(trial, device) for device in allocator.devices)
    assert (large.recompute, large.gpu_gb > 5.9) == (0, True)
    assert (small.recompute > 0, small.gpu_gb <= 5.9 - CUDA_CONTEXT_GB) == (True, True)

    allocator.plan_devices(plan_paper_trials([point | {"precision": "bf16"} for point in points]))
    assert get_worker_counts(allocator)["GTX 1060"] == 0


def test_sequential_trials_use_the_gpu_on_which_all_fit():
    gpus = [make_gpu(1.5, "fast", flop_rate=H100_FLOP_RATE), make_gpu(8, "large")]
    allocator = make_gpu_allocator(gpus, is_sequential=True)
    allocations = allocator.plan_devices(plan_paper_trials([{"seed": 1}, {"seed": 2}]))
    assert get_worker_counts(allocator) == {"fast": 0, "large": 1}
    assert {resources.device for resources in allocations.values()} == {"cuda:1"}


def test_allocator_rejects_a_request_that_no_machine_can_satisfy():
    with pytest.raises(InputError, match=r"does not fit in 1\.5 GB"):
        make_gpu_allocator([make_gpu(1), make_gpu(1.5)]).plan_devices(plan_paper_trials([{}]))
    for options, message in [({"threads": 3}, "more than 2 CPUs"), ({"gpus_per_trial": 0.5}, "needs a GPU")]:
        with pytest.raises(InputError, match=message):
            ResourceAllocator([Machine(2, 8, False)], Options(**options))


@pytest.mark.parametrize(
    ("cpu_count", "memory_gb", "trial_count", "expected_threads"),
    [(2, 24, 20, 1), (2, 24, 1, 2), (64, 256, 8, 8), (8, 3, 20, 3)],
)
def test_divide_cpus_is_limited_by_host_memory(trial, cpu_count, memory_gb, trial_count, expected_threads):
    allocator = ResourceAllocator([Machine(cpu_count, memory_gb, False)], Options())
    allocator.divide_cpus([trial], trial_count)
    assert allocator.plan_devices([trial])[trial.job.trial].threads == expected_threads


def test_concurrency_is_limited_by_host_memory_even_with_one_thread_per_trial(trial):
    allocator = ResourceAllocator([Machine(16, 3, False)], Options(threads=1))
    allocator.divide_cpus([trial], 20)
    resources = allocator.plan_devices([trial] * 20)[trial.job.trial]
    assert (resources.threads, allocator.devices[0].packing.worker_count) == (1, 2)


@pytest.mark.parametrize(("value", "expected"), [("1", 1), ("4", 4), ("99", 16), ("", 16), ("4,2", 16)])
def test_omp_num_threads_sets_the_thread_count(trial, monkeypatch, value, expected):
    monkeypatch.delenv("PYTHONWARNINGS", raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert get_single_trial_thread_count(trial) == expected


def test_omp_num_threads_from_ray_exec_is_ignored(trial, monkeypatch):
    from ray.autoscaler._private.command_runner import _with_interactive

    exported = dict(re.findall(r"(\w+)=(\w+)", _with_interactive("true")[-1]))
    assert exported["OMP_NUM_THREADS"] == "1"
    for name, value in exported.items():
        monkeypatch.setenv(name, value)
    assert get_single_trial_thread_count(trial) == 16
    assert get_single_trial_thread_count(trial, threads=1) == 1
