"""Sample the first GPU, and the memory of this process's descendants, while a command runs."""

import threading
from contextlib import contextmanager, suppress
from statistics import fmean

import psutil
import pynvml

from petreid.config.hardware import GB

INTERVAL_SECONDS = 0.2


@contextmanager
def monitor_gpu(machine):
    """Yield a dict that, after the block, has the mean utilization and peak memory. Without a GPU it is empty."""
    usage, samples, is_finished = {}, [], threading.Event()
    if not machine.gpus:
        yield usage
        return
    pynvml.nvmlInit()
    handle = pynvml.nvmlDeviceGetHandleByIndex(0)
    idle_bytes = pynvml.nvmlDeviceGetMemoryInfo(handle).used

    def collect_samples():
        while not is_finished.wait(INTERVAL_SECONDS):
            with suppress(psutil.NoSuchProcess):
                rss = max((child.memory_info().rss for child in psutil.Process().children(recursive=True)), default=0)
                used_bytes = pynvml.nvmlDeviceGetMemoryInfo(handle).used - idle_bytes
                samples.append((pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100, used_bytes / GB, rss / GB))

    thread = threading.Thread(target=collect_samples)
    thread.start()
    try:
        yield usage
    finally:
        is_finished.set()
        thread.join()
    utilizations, gpu_gb, process_gb = zip(*samples, strict=True)
    usage.update(gpu_utilization=fmean(utilizations), gpu_peak_gb=max(gpu_gb), process_peak_gb=max(process_gb))
