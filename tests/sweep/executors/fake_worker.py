"""A worker that logs its attempts instead of training, so that Ray's logical GPUs can stand in for real ones."""

import json
import os
import time
from pathlib import Path

import ray

from petreid.store.records import Epoch
from petreid.sweep.executors.messages import Event
from petreid.sweep.executors.worker import TrialWorker

EPOCH_COUNT = 200


class LoggingWorker(TrialWorker):
    def warm_up(self, spec):
        pass

    def run_attempt(self, job, resources, on_epoch):
        """Wait until $PETREID_TEST_CONCURRENCY attempts have started, which shows that they run at once."""
        log_directory, start_time = job.output_directory / "attempts", time.time()
        (log_directory / job.trial).touch()
        while len(list(log_directory.iterdir())) < int(os.environ["PETREID_TEST_CONCURRENCY"]):
            assert time.time() < start_time + 300
            time.sleep(0.05)
        for number in range(1, EPOCH_COUNT + 1):
            on_epoch(Epoch(epoch=number, frozen=False, lr=0, losses={}, val_map=0, val_rank1=0, seconds=0))
        entry = {"pid": os.getpid(), "gpu": os.environ["CUDA_VISIBLE_DEVICES"], "ray_gpus": len(ray.get_gpu_ids())}
        entry["is_prestarted"] = os.environ["RAY_JOB_ID"] == ray.JobID.nil().hex()
        (log_directory / job.trial).write_text(json.dumps(entry | {"directory": str(Path.cwd())}))
        return Event(kind="done", seconds=time.time() - start_time)
