"""The messages between the driver and its workers. The Tune process forwards them as lines of JSON.

It prefixes each event with the id of its worker and a space.
"""

from typing import Literal

from pydantic import BaseModel


class TuneOptions(BaseModel, frozen=True):
    """The arguments of the Tune process."""

    temp_directory: str
    trainable: str
    """The workers' class, as ``MODULE:NAME``."""
    address: str | None
    """The address of a cluster, or ``None`` to start a private Ray."""
    prestarted_count: int = 0
    """The number of worker processes that a private Ray starts at once."""
    gpu_uuids: list[str] = []
    preloaded_modules: list[str] = []
    """What those processes import while Tune starts."""


class WorkerSpec(BaseModel, frozen=True):
    """The placement of one worker process."""

    worker_id: int
    bundle: dict[str, float]
    """The resources that it reserves from Ray."""
    node_id: str | None = None
    environment: dict[str, str] = {}
    modules: list[str] = []
    """What it imports before its first attempt."""


class Task(BaseModel, frozen=True):
    """One Tune trial. A worker's first task starts its process, and its last one ends it."""

    worker: WorkerSpec
    action: Literal["start", "run", "stop"]
    job: str = ""
    """With `resources`, the JSON of the attempt to run."""
    resources: str = ""


class Event(BaseModel, frozen=True):
    """A task yields any number of `epoch` events, and then one of another kind."""

    kind: Literal["epoch", "done", "unusable", "died"]
    text: str = ""
    """The JSON of the epoch, or the reason why the device is unusable or the worker died."""
    seconds: float = 0
    """The duration of the attempt."""
    retained_gb: float = 0
    """The GPU memory that torch's allocator still holds after the attempt."""
