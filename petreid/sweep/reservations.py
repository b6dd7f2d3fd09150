"""Shares a GPU's memory between a user's concurrent commands, through files that expire when their command exits."""

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import gettempdir

from filelock import FileLock
from pydantic import BaseModel

from petreid.config.hardware import Gpu
from petreid.hashing import compute_hash
from petreid.store.file_io import write_bytes
from petreid.store.locks import is_lock_held


class _Claim(BaseModel, frozen=True):
    capacity_gb: float
    reserved_gb: float = 0
    requested_gb: float = 0
    """The total that the command waits to reserve, or 0. It waits only while none of its trials runs on the GPU."""
    request_time: float = 0


class GpuReservation:
    """This command's claim on one GPU. Read and update it within `lock`. Waiting commands are served in order."""

    def __init__(self, gpu: Gpu) -> None:
        user_id = os.getuid() if hasattr(os, "getuid") else ""  # Windows has a temporary directory per user.
        self._directory = Path(gettempdir(), f"petreid-gpus-{user_id}", compute_hash(gpu.uuid))
        self._path = self._directory / f"{uuid.uuid4().hex}.json"
        self._liveness_lock = FileLock(self._path.with_suffix(".lock"))
        self._others = self._read_other_claims()
        # The free memory excludes what other commands use now, and will return.
        first_capacity_gb = max((claim.capacity_gb for claim in self._others), default=0)
        self.capacity_gb = max(gpu.free_gb, min(first_capacity_gb, gpu.free_gb + self._sum_other_reservations()))
        """The memory that is free while no command uses the GPU."""
        self._claim = _Claim(capacity_gb=self.capacity_gb)

    @contextmanager
    def lock(self) -> Iterator[None]:
        self._directory.parent.mkdir(mode=0o700, exist_ok=True)
        with FileLock(self._directory / "directory.lock"):
            self._others = self._read_other_claims()
            yield

    @property
    def available_gb(self) -> float:
        """The total that this command may reserve, after the other reservations and the earlier requests."""
        requested_gb = sum(claim.requested_gb - claim.reserved_gb for claim in self._list_earlier_requests())
        return self.capacity_gb - self._sum_other_reservations() - requested_gb

    @property
    def blocks_earlier_request(self) -> bool:
        """Whether the first waiting command cannot start until the idle commands, such as this one, release memory."""
        if not (requests := self._list_earlier_requests()):
            return False
        first = min(requests, key=lambda claim: claim.request_time)
        idle_gb = sum(claim.reserved_gb for claim in self._others if claim.requested_gb and claim is not first)
        return first.requested_gb + idle_gb + self._claim.reserved_gb > first.capacity_gb

    def update_claim(self, reserved_gb: float, requested_gb: float = 0) -> None:
        request_time = (self._claim.request_time or time.time()) if requested_gb else 0
        claim = _Claim(
            capacity_gb=self.capacity_gb, reserved_gb=reserved_gb, requested_gb=requested_gb, request_time=request_time
        )
        if claim != self._claim:
            if not self._liveness_lock.is_locked:
                self._liveness_lock.acquire()
            write_bytes(self._path, claim.model_dump_json().encode(), durable=False)
            self._claim = claim

    def release_claim(self) -> None:
        self._liveness_lock.release()
        _delete_claim(self._path)
        self._claim = _Claim(capacity_gb=self.capacity_gb)

    def _list_earlier_requests(self) -> list[_Claim]:
        request_time = self._claim.request_time or float("inf")
        return [claim for claim in self._others if claim.requested_gb and claim.request_time < request_time]

    def _sum_other_reservations(self) -> float:
        return sum(claim.reserved_gb for claim in self._others)

    def _read_other_claims(self) -> list[_Claim]:
        claims = []
        for path in set(self._directory.glob("*.json")) - {self._path}:
            if not is_lock_held(FileLock(path.with_suffix(".lock"))):  # Its command was killed.
                _delete_claim(path)
            with suppress(FileNotFoundError):
                claims.append(_Claim.model_validate_json(path.read_bytes()))
        return claims


def _delete_claim(path: Path) -> None:
    path.unlink(missing_ok=True)
    path.with_suffix(".lock").unlink(missing_ok=True)
