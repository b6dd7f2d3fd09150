import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import call, create_autospec

import pytest

from petreid import InputError
from petreid.store.output_directory import OutputDirectory
from petreid.store.records import Epoch
from petreid.sweep.callbacks import CallbackList, TrialCallback
from petreid.sweep.executors.messages import Event
from petreid.sweep.packing import CUDA_CONTEXT_GB
from petreid.sweep.scheduler import MAX_CRASH_RETRIES, TrialScheduler, Worker, sort_trials
from petreid.sweep.timing import SweepTimer
from petreid.training.job import OUT_OF_MEMORY
from petreid.training.memory import estimate_gpu_memory_gb
from tests.sweep.machines import H100_FLOP_RATE, SimulatedCommand, make_gpu, make_gpu_allocator, plan_paper_trials

LARGE = {"dve.weight": 0.2, "dve.block": 9}
SMALL = {"batch.p": 4, "batch.k": 2}


def make_callback():
    return create_autospec(TrialCallback, instance=True)


def plan_seeds(point, count):
    return plan_paper_trials([point | {"seed": seed} for seed in range(count)])


def list_ended_ids(callback):
    return [event.args[0].job.trial for event in callback.on_trial_end.call_args_list]


def write_status(output_path, job, status, error=None):
    record = job.record.model_copy(update={"status": status, "error": error})
    OutputDirectory(output_path).get_trial(job.trial).write_record(record)


def test_sort_trials_starts_each_prefix_before_its_branches_and_long_trials_first():
    points = [{"dve.weight": weight, "dve.block": block} for block in (3, 9) for weight in (0.1, 0.5)]
    trials = plan_paper_trials([{"method": "zero_shot"}, *points, {}])
    assert [trials.index(trial) for trial in sort_trials(trials[::-1])] == [0, 4, 2, 5, 3, 1]


@pytest.mark.parametrize("seed", range(10))
def test_workers_stay_within_the_budget_including_idle_contexts(tmp_path, seed):
    rng = random.Random(seed)
    points = [rng.choice([LARGE, SMALL, SMALL, {}]) | {"seed": index} for index in range(rng.randint(2, 12))]
    trials, budget_gb, callback = plan_paper_trials(points), rng.uniform(4.5, 16), make_callback()
    allocator = make_gpu_allocator([make_gpu(79, flop_rate=10 * H100_FLOP_RATE)], gpu_memory=budget_gb)

    def retain_memory(job, resources, worker):
        assert resources.gpu_gb >= estimate_gpu_memory_gb(job.recipe, 42, resources.recompute)
        return Event(kind="done", retained_gb=rng.uniform(0, resources.gpu_gb))

    with SimulatedCommand(allocator, tmp_path, retain_memory) as command:
        command.run_plan(trials, callback)
    assert sorted(list_ended_ids(callback)) == sorted(trial.job.trial for trial in trials)
    assert command.tune.peak_gb <= budget_gb + 1e-6


def test_workers_stay_warm_across_trial_sizes_and_phases(tmp_path):
    allocator = make_gpu_allocator([make_gpu(8)], gpus_per_trial=0.5)
    with SimulatedCommand(allocator, tmp_path) as command:
        for plan in (plan_seeds(LARGE, 2) + plan_seeds(SMALL, 2), plan_seeds({}, 3)):
            command.run_plan(plan, make_callback())
    assert command.tune.actions == ["start"] * 2 + ["run"] * 7
    assert command.tune.max_running_count == 2


def test_out_of_memory_is_retried_with_more_memory_and_then_more_recomputation(tmp_path):
    trials, callback, allocations = plan_seeds(SMALL, 4), make_callback(), []

    def run_out_of_memory(job, resources, worker):
        if job.trial == trials[3].job.trial:
            allocations.append((resources.gpu_gb, resources.recompute))
            write_status(tmp_path, job, "failed", f"{OUT_OF_MEMORY}: tried 2 GiB")

    with SimulatedCommand(
        make_gpu_allocator([make_gpu(8)], gpus_per_trial=0.5), tmp_path, run_out_of_memory
    ) as command:
        command.run_plan(trials, callback)
    assert allocations == sorted(set(allocations))
    assert (allocations[0], allocations[-1]) == ((4 - CUDA_CONTEXT_GB, 0), (8 - CUDA_CONTEXT_GB, 1))
    assert command.tune.actions.count("stop") == 1  # The other worker's context.
    assert command.tune.peak_gb <= 8
    assert callback.on_trial_end.call_args.args[1].error.startswith(OUT_OF_MEMORY)


def test_one_out_of_memory_error_corrects_the_later_trials_of_that_size(tmp_path):
    callback = make_callback()

    def require_twice_the_estimate(job, resources, worker):
        fits = resources.gpu_gb >= 2 * estimate_gpu_memory_gb(job.recipe, 42, resources.recompute)
        write_status(tmp_path, job, *(["done"] if fits else ["failed", OUT_OF_MEMORY]))

    with SimulatedCommand(make_gpu_allocator([make_gpu(24)]), tmp_path, require_twice_the_estimate) as command:
        command.run_plan(plan_seeds(LARGE, 5), callback)
    assert callback.on_trial_retry.call_count == 1
    assert [event.args[1].status for event in callback.on_trial_end.call_args_list] == ["done"] * 5


def test_trial_whose_worker_keeps_dying_fails(tmp_path):
    allocator, callback = make_gpu_allocator([make_gpu(8)]), make_callback()
    with SimulatedCommand(allocator, tmp_path, lambda *_: Event(kind="died", text="SIGSEGV")) as command:
        command.run_plan(plan_seeds({}, 1), callback)
    assert command.tune.actions.count("run") == 1 + MAX_CRASH_RETRIES
    assert [(record.status, record.error) for record in command.directory.read_records()] == [
        ("failed", "The worker died: SIGSEGV")
    ]


def test_gpu_that_torch_cannot_use_is_left_out_unless_it_is_the_only_one(tmp_path):
    old, new, callback = make_gpu(6, "GTX 1060"), make_gpu(24), make_callback()

    def reject_old_gpu(job, resources, worker):
        if worker.environment.get("CUDA_VISIBLE_DEVICES", old.uuid) == old.uuid:
            return Event(kind="unusable", text="no kernel image")
        return None

    with SimulatedCommand(make_gpu_allocator([old, new]), tmp_path, reject_old_gpu) as command:
        command.run_plan(plan_seeds({}, 4), callback)
    assert len(set(list_ended_ids(callback))) == 4
    assert callback.on_device_notice.call_args_list == [call("Continuing without GTX 1060: no kernel image")]
    with (
        SimulatedCommand(make_gpu_allocator([old]), tmp_path, reject_old_gpu) as command,
        pytest.raises(InputError, match="no kernel image"),
    ):
        command.run_plan(plan_seeds({}, 1), callback)


def test_single_trial_moves_to_an_unused_gpu_if_its_own_fails(tmp_path):
    broken, callback = make_gpu(24, flop_rate=H100_FLOP_RATE), make_callback()

    def reject_broken_gpu(job, resources, worker):
        return (
            Event(kind="unusable", text="lost") if worker.environment["CUDA_VISIBLE_DEVICES"] == broken.uuid else None
        )

    with SimulatedCommand(make_gpu_allocator([broken, make_gpu(8)]), tmp_path, reject_broken_gpu) as command:
        command.run_plan(plan_seeds({}, 1), callback)
    assert (callback.on_trial_start.call_count, callback.on_trial_end.call_count) == (2, 1)


def test_slow_gpu_takes_no_trial_that_would_outlast_the_sweep(tmp_path):
    fast, slow, methods_by_gpu = make_gpu(24, flop_rate=120e12), make_gpu(6, flop_rate=2.6e12), {}

    def record_method(job, resources, worker):
        methods_by_gpu.setdefault(worker.environment["CUDA_VISIBLE_DEVICES"], []).append(job.recipe.settings.method)

    plan = plan_seeds({}, 6) + plan_paper_trials([{"method": "zero_shot"}])
    with SimulatedCommand(make_gpu_allocator([fast, slow]), tmp_path, record_method) as command:
        command.run_plan(plan, make_callback())
    assert methods_by_gpu == {fast.uuid: ["dual_stream"] * 6, slow.uuid: ["zero_shot"]}


def test_search_is_asked_for_a_trial_only_when_a_worker_is_idle_and_an_oversized_point_fails(tmp_path):
    plan, callback, ended_counts = plan_seeds({}, 4), make_callback(), []
    (oversized,) = plan_paper_trials([{"batch.p": 40, "batch.k": 40}])

    def iter_trials():
        for trial in [*plan, oversized]:
            ended_counts.append(callback.on_trial_end.call_count)
            yield trial

    with SimulatedCommand(make_gpu_allocator([make_gpu(8)], gpus_per_trial=0.5), tmp_path) as command:
        command.run_plan(plan, callback, iter_trials())
    assert ended_counts == [0, 0, 1, 2, 3]
    assert "does not fit" in command.directory.get_trial(oversized.job.trial).read_record().error


@pytest.mark.parametrize("points", [(LARGE, LARGE), (SMALL, LARGE), (SMALL, SMALL, LARGE)])
def test_concurrent_commands_share_a_gpu_and_take_turns(tmp_path, points):
    gpu, memory_by_worker, order = make_gpu(8, flop_rate=H100_FLOP_RATE), {}, []
    plans, barrier = [plan_seeds(point, 8) for point in points], threading.Barrier(len(points))

    def run_command(index):
        allocator, callback = make_gpu_allocator([gpu], host_memory_gb=10), make_callback()
        with SimulatedCommand(
            allocator, tmp_path / str(index), lambda *_: order.append(index), memory_by_worker, seconds=0.02
        ) as command:
            barrier.wait()
            command.run_plan(plans[index], callback)
        return len(list_ended_ids(callback)), command.tune.peak_gb

    with ThreadPoolExecutor() as pool:
        results = list(pool.map(run_command, range(len(points))))
    assert [count for count, _ in results] == [8] * len(points)
    assert max(peak_gb for _, peak_gb in results) <= 8 + 1e-6
    assert order != sorted(order, key=order.index)


def test_later_command_plans_with_the_memory_that_an_earlier_one_will_return():
    gpu = make_gpu(7.6)
    reservation = make_gpu_allocator([gpu]).devices[0].reservation
    with reservation.lock():
        reservation.update_claim(7)
    budgets_gb = [make_gpu_allocator([replace(gpu, free_gb=gb)]).devices[0].budget_gb for gb in (7, 0.6, 0.1)]
    assert budgets_gb == pytest.approx([7.6, 7.6, 7.1])  # In the last case, another program has taken 0.5 GB.

    reservation._liveness_lock.release()  # As when its process is killed.
    assert make_gpu_allocator([replace(gpu, free_gb=0.6)]).devices[0].budget_gb == 0.6


def test_scheduler_reports_each_event_to_every_callback_in_order(tmp_path):
    (trial,), callbacks = plan_seeds({}, 1), [make_callback(), make_callback()]
    epoch = Epoch(epoch=1, frozen=False, lr=0, losses={}, val_map=0, val_rank1=0, seconds=0)
    allocator = make_gpu_allocator([make_gpu(8)], address="cluster:6379")
    allocator.plan_devices([trial])
    worker = Worker(allocator.devices[0], is_ready=True)
    scheduler = TrialScheduler(
        [trial], OutputDirectory.create(tmp_path), allocator, CallbackList(callbacks), SweepTimer()
    )
    scheduler.assign_workers([worker])
    scheduler.finish_attempt(worker, worker_error="The worker died")
    scheduler.assign_workers([worker])
    resources = worker.attempt.resources
    scheduler.report_epoch(worker.attempt, epoch)
    scheduler.finish_attempt(worker)

    expected = [
        call.on_trial_start(trial, resources),
        call.on_trial_retry(trial, "lost its worker"),
        call.on_trial_start(trial, resources),
        call.on_epoch_end(trial, epoch),
        call.on_trial_end(trial, trial.job.record),
    ]
    assert [callback.method_calls for callback in callbacks] == [expected] * 2
    assert scheduler.is_finished()
