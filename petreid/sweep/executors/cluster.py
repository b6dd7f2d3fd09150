"""The executor for an existing Ray cluster. Every node is validated before the first trial."""

import hashlib
import socket
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import petreid
from petreid.config.encoder_spec import WeightsFile
from petreid.config.hardware import Machine
from petreid.errors import InputError
from petreid.store.cache import Cache
from petreid.store.weights import locate_weights
from petreid.sweep.executors.messages import TuneOptions
from petreid.sweep.executors.pool import WorkerPoolExecutor, compute_ray_fraction
from petreid.sweep.executors.ray_compat import connect_ray
from petreid.sweep.planner import PlannedTrial
from petreid.sweep.resources import Device
from petreid.sweep.scheduler import TrialScheduler

type Node = dict[str, Any]
"""An entry of `ray.nodes()`."""
type NodeReport = tuple[str, Machine] | None
"""A node's `describe_installation()` and hardware, or ``None`` if it cannot import petreid."""

_CONNECT_TIMEOUT_SECONDS = 10


class ClusterExecutor(WorkerPoolExecutor):
    """Runs trials on an existing Ray cluster. If some nodes have GPUs, only those nodes run trials."""

    def __init__(self, address: str) -> None:
        super().__init__()
        self.description, self._address = f"on the cluster at {address}", address
        _validate_address(address)
        try:
            self._connect_cluster(address)
            self._nodes, self.machines = _select_nodes(_inspect_nodes(address))
        except BaseException:
            self.close()
            raise

    def check_file_access(self, plan: Sequence[PlannedTrial]) -> None:
        job = plan[0].job
        tables = {id(trial.split): trial.table for trial in plan}.values()
        photo_paths = sorted({path for table in tables for path in table["path"]})
        weight_files = {file for trial in plan for file in trial.job.recipe.weight_files}
        probe_path = job.output_directory / f".{uuid.uuid4().hex}.probe"
        job.output_directory.mkdir(parents=True, exist_ok=True)
        probe_path.touch()
        try:
            errors = _call_on_nodes(
                self._nodes, _find_access_error, probe_path, photo_paths, weight_files, job.cache_directory
            )
        finally:
            probe_path.unlink()
        if messages := [f"{_format_node(node)} {error}" for node, error in errors if error]:
            raise InputError("\n".join(messages))

    def _build_tune_options(self, temp_directory: str) -> TuneOptions:
        return TuneOptions(temp_directory=temp_directory, trainable=self.trainable, address=self._address)

    def _get_worker_placement(self, device: Device) -> tuple[dict[str, float], str | None]:
        """Reserve equal fractions on all of a node's GPUs, because Ray does not distinguish between them."""
        counts = [count for other, count in self._worker_counts.items() if other.machine_index == device.machine_index]
        cpu_fraction = compute_ray_fraction(device.machine.cpus, sum(counts))
        cpu_count = min(self._cpus_per_worker, int(cpu_fraction) or cpu_fraction)
        gpu_fraction = compute_ray_fraction(1, max(counts)) if device.gpu else 0
        return {"CPU": cpu_count, "GPU": gpu_fraction}, self._nodes[device.machine_index]["NodeID"]

    def _check_devices(self, scheduler: TrialScheduler) -> None:
        import ray

        if starting_workers := [
            worker for worker in self._workers if not (worker.is_ready or worker.device.is_disabled)
        ]:
            live_ids = {node["NodeID"] for node in ray.nodes() if node["Alive"]}
            for worker in starting_workers:
                if (node := self._nodes[worker.device.machine_index])["NodeID"] not in live_ids:
                    self._disable_device(scheduler, worker, f"{_format_node(node)} has left the cluster.")

    def _connect_cluster(self, address: str) -> None:
        try:
            self.enter_context(connect_ray(address=address))
        except Exception as error:  # Ray's errors for a missing cluster or token have no common base class.
            raise InputError(f"Cannot connect to the Ray cluster at --address {address}: {error}") from None


def describe_installation() -> str:
    """Return petreid's version and a digest of its source, which distinguishes two checkouts of one version."""
    source = b"".join(path.read_bytes() for path in sorted(Path(petreid.__file__).parent.rglob("*.py")))
    return f"{version('petreid')} ({hashlib.sha256(source).hexdigest()[:8]})"


def _validate_address(address: str) -> None:
    """Check that something listens at `address`, because Ray would retry a wrong one for minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if not port.isdigit() or "://" in host:
        raise InputError(f"--address must be `auto` or the head node's HOST:PORT, got {address}.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=_CONNECT_TIMEOUT_SECONDS).close()
    except (OSError, OverflowError) as error:
        raise InputError(f"No Ray cluster answers at --address {address}: {error}") from None


def _inspect_nodes(address: str) -> list[tuple[Node, NodeReport]]:
    """Return the nodes that offer a CPU, each with its report."""
    import ray

    # Nested and with a quoted annotation, so that it is pickled by value and can run on a node without petreid.
    def inspect_node() -> "NodeReport":
        try:
            from petreid.config.hardware import detect_hardware
            from petreid.sweep.executors.cluster import describe_installation
        except ImportError:
            return None
        return describe_installation(), detect_hardware()

    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU", 0) >= 1]
    if not (reports := _call_on_nodes(nodes, inspect_node)):
        raise InputError(f"No node of the cluster at --address {address} offers a CPU.")
    return reports


def _select_nodes(reports: Sequence[tuple[Node, NodeReport]]) -> tuple[list[Node], list[Machine]]:
    """Return the nodes that run trials: those with NVIDIA GPUs, or else with other usable GPUs, or else all."""
    gpu_reports = [(node, report) for node, report in reports if node["Resources"].get("GPU")]
    with_gpus = [(node, machine) for node, report in gpu_reports if (machine := _validate_node(node, report)).gpus]
    selected = (
        [(node, machine) for node, machine in with_gpus if machine.gpus[0].is_nvidia]
        or with_gpus
        or [(node, _validate_node(node, report)) for node, report in reports]
    )
    return [node for node, _ in selected], [machine for _, machine in selected]


def _validate_node(node: Node, report: NodeReport) -> Machine:
    """Check a node's petreid, and return its hardware, limited to the resources that it offers Ray."""
    expected = describe_installation()
    if report is None or report[0] != expected:
        actual = f"petreid {report[0]}" if report else "no petreid or an older version"
        raise InputError(f"{_format_node(node)} has {actual}, and this machine has {expected}. Install the same.")
    _, machine = report
    cpu_count, gpu_count = int(node["Resources"]["CPU"]), int(node["Resources"].get("GPU", 0))
    return replace(machine, cpus=cpu_count, gpus=machine.gpus[:gpu_count])


def _call_on_nodes[Result](
    nodes: Sequence[Node], function: Callable[..., Result], *args: Any
) -> list[tuple[Node, Result]]:
    """Return each node with its result. Dead nodes, which Ray lists as alive for a while, are omitted."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    task = ray.remote(num_cpus=0)(function)
    strategies = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
    futures = [task.options(scheduling_strategy=strategy).remote(*args) for strategy in strategies]
    results = []
    for node, future in zip(nodes, futures, strict=True):
        with suppress(ray.exceptions.TaskUnschedulableError):
            results.append((node, ray.get(future)))
    return results


def _find_access_error(
    probe_path: Path, photo_paths: list[str], weight_files: set[WeightsFile], cache_directory: Path | None
) -> str | None:
    """Run on a node, and describe the first kind of file that it cannot access."""
    try:
        probe_path.open("r+").close()
    except OSError:
        return f"cannot write to this machine's {probe_path.parent}. Put --out on a disk that all nodes mount."
    if missing := [path for path in photo_paths if not Path(path).exists()]:
        return (
            f"lacks {len(missing)} of the {len(photo_paths)} photos, such as {missing[0]}. "
            "They must have the same path on every node."
        )
    try:
        for file in weight_files:
            locate_weights(file, Cache.from_directory(cache_directory))
    except InputError as error:
        return f"lacks weights. {error}"
    return None


def _format_node(node: Node) -> str:
    return f"Node {node['NodeManagerHostname']} ({node['NodeManagerAddress']}, {node['NodeID'][:8]})"
