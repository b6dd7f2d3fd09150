"""The options of a run, which are the same on the command line and in Python."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from petreid.errors import InputError


@dataclass(frozen=True)
class Options:
    """The keywords of `Study.run` and `Search.run`. Each is also a command-line option.

    Args:
        data: A directory, a table or a pandas data frame, or a list of them to pool. Default: the synthetic demo set.
        out: The output directory.
        preset: The name of a preset. Default: `paper`, or `demo` on the demo set.
        settings: Overrides for every trial, by dotted key.
        seeds: Run every point at these seeds, instead of the study's.
        baselines: Whether to include the untrained baselines.
        address: The address of a Ray cluster. Default: a private Ray on this machine.
        ray: If false, the trials run sequentially in this process.
        cache: The cache directory, instead of the default one.
        threads: The number of CPU threads per trial.
        gpu_memory: The maximum memory to use on each GPU, in GB.
        gpus_per_trial: The fraction of a GPU for each trial, instead of the packing with the highest throughput.
        dry_run: Print the plan, and run nothing.

    Raises:
        InputError: If a value is out of range, two options conflict, or `out` or `cache` cannot be a directory.

    Example:
        >>> options = Options(data="photos", seeds=[7, 42], gpu_memory=6)
        >>> results = Study("baseline").run(**vars(options))
    """

    data: Any = None
    out: str | Path = "runs"
    preset: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    seeds: Sequence[int] = ()
    baselines: bool = True
    address: str | None = None
    ray: bool = True
    cache: str | Path | None = None
    threads: int | None = None
    gpu_memory: float | None = None
    gpus_per_trial: float | None = None
    dry_run: bool = False

    def __post_init__(self) -> None:
        for name in ("threads", "gpu_memory", "gpus_per_trial"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise InputError(f"--{name.replace('_', '-')} must be above 0, got {value}.")
        if self.gpus_per_trial and self.gpus_per_trial > 1:
            raise InputError(f"--gpus-per-trial must be at most 1, got {self.gpus_per_trial}: a trial runs on one GPU.")
        if self.address and not self.ray:
            raise InputError(f"--address {self.address} names a Ray cluster, so it cannot be combined with --no-ray.")
        for option, path in (("--out", self.out), ("--cache", self.cache or ".")):
            if not (nearest := find_nearest_existing_path(Path(path).expanduser().absolute())).is_dir():
                raise InputError(f"{option} must be a directory, but {nearest} is a file.")

    @property
    def cluster_address(self) -> str | None:
        """`address`, unless it is Ray's name for a new instance on this machine."""
        return None if self.address == "local" else self.address

    @property
    def sources(self) -> list[Any]:
        if self.data is None:
            return []
        return list(self.data) if isinstance(self.data, list | tuple) else [self.data]

    @property
    def out_path(self) -> Path:
        return Path(self.out).expanduser().resolve()

    @property
    def preset_name(self) -> str:
        return self.preset or ("paper" if self.sources else "demo")


def find_nearest_existing_path(path: Path) -> Path:
    """Return the absolute `path` if it exists, or else its closest existing ancestor."""
    return next(candidate for candidate in (path, *path.parents) if candidate.exists())
