"""The baseline: the dual-stream paper's trials written with timm, a DataLoader and stock Ray Tune.

    python benchmarks/baseline_sweep.py PHOTOS.parquet TRIALS.json RESULTS.json

PHOTOS has `path`, `identity` and `split`. TRIALS is a list of settings with petreid's keys, and RESULTS receives each
trial's scores and times. It shares only Ray startup and hardware detection with petreid, so it also checks training.

A CPU runs one trial per core. A GPU runs one at a time, because no two `paper` trials of this code fit in 8 GB.
"""

import argparse
import copy
import json
import math
import os
import time
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd


@cache
def load_frozen_network(name, size, device):
    """Load a pretrained network, once per reused worker."""
    import timm

    options = {"num_classes": 0} | ({} if "resnet" in name else {"img_size": size})
    if name.endswith(".openai"):
        options["pretrained_cfg_overlay"] = {"hf_hub_filename": "open_clip_model.safetensors"}
    elif not Path(name).is_dir():
        options["pretrained_cfg_overlay"] = {"custom_load": False}
    network = timm.create_model(f"local-dir:{name}" if Path(name).is_dir() else name, pretrained=True, **options)
    return network.to(device).eval().requires_grad_(False)


def run_trial(config, photos, threads, workers, report=lambda metrics: None):
    import timm
    import torch
    from baseline_model import DualStream, PhotoDataset, compute_map
    from pytorch_metric_learning.samplers import MPerClassSampler
    from torch.utils.data import DataLoader

    torch.set_num_threads(threads)
    torch.manual_seed(config["seed"])
    np.random.seed(config["seed"])
    device, size = "cuda" if torch.cuda.is_available() else "cpu", config["image_size"]
    batch_size = config["batch.p"] * config["batch.k"]
    timm.layers.set_fused_attn(device == "cuda" or config["precision"] == "fp32")  # The faster kernel, as in petreid.
    torch.backends.cudnn.benchmark = True

    def create_loader(split, **options):
        dataset = PhotoDataset(photos[photos["split"] == split], config, augment=split == "train")
        worker_options = {"num_workers": workers, "persistent_workers": workers > 0, "pin_memory": device == "cuda"}
        return DataLoader(dataset, **worker_options, **options)

    labels = photos.loc[photos["split"] == "train", "identity"].factorize()[0]
    steps = math.ceil(len(labels) / batch_size) if config["train.steps"] == "auto" else config["train.steps"]
    sampler = MPerClassSampler(labels, m=config["batch.k"], batch_size=batch_size, num_batches=steps)
    train_loader = create_loader("train", batch_sampler=sampler)
    val_loader = create_loader("val", batch_size=batch_size)

    clip = load_frozen_network(config["clip"], size, device) if config["method"] == "dual_stream" else None
    model = DualStream(
        config, copy.deepcopy(load_frozen_network(config["backbone"], size, device)), clip, labels.max() + 1
    )
    model.to(device, memory_format=torch.channels_last)
    head_parameters = [
        parameter for name, parameter in model.named_parameters() if not name.startswith(("backbone.", "clip."))
    ]
    groups = [{"params": head_parameters}, {"params": model.backbone.parameters(), "lr": config["train.backbone_lr"]}]
    optimizer = torch.optim.AdamW(groups, config["train.lr"], weight_decay=config["train.weight_decay"], fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: get_lr_factor(epoch, config))
    scaler = torch.amp.GradScaler(device, enabled=config["precision"] == "fp16")

    epochs, best_map, best_state = [], -1, None
    for epoch in range(config["train.epochs"]):
        is_frozen, start_time, losses = epoch < config["train.frozen_epochs"], time.perf_counter(), []
        model.backbone.requires_grad_(not is_frozen)
        model.train()
        batch_sizes = []
        for images, targets, _ in train_loader:
            loss = model.compute_loss(images.to(device, non_blocking=True), targets.to(device, non_blocking=True))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            losses.append(loss.detach())
            batch_sizes.append(len(images))
        schedule.step()
        loss, training_seconds = torch.stack(losses).mean().item(), time.perf_counter() - start_time
        val_map = compute_map(model.embed_dataset(val_loader, device))
        if val_map > best_map:
            best_map = val_map
            best_state = {
                name: tensor.clone() for name, tensor in model.state_dict().items() if not name.startswith("clip.")
            }
        times = {"training_seconds": training_seconds, "seconds": time.perf_counter() - start_time}
        epochs.append({"frozen": is_frozen, "batch_sizes": batch_sizes, "loss": loss} | times)
        report({"val_map": val_map})
    model.load_state_dict(best_state, strict=False)
    test_map = compute_map(
        *(model.embed_dataset(create_loader(split, batch_size=batch_size), device) for split in ("query", "gallery"))
    )
    return {"val_map": best_map, "test_map": test_map, "epochs": epochs}


def get_lr_factor(epoch, config):
    warmup, epochs = config["train.warmup_epochs"], config["train.epochs"]
    if epoch < warmup:
        return 0.2 + 0.8 * epoch / (warmup - 1) if warmup > 1 else 1
    return (1 + math.cos(math.pi * (epoch - warmup) / max(1, epochs - warmup))) / 2


def run_on_tune(trials, photos, machine, concurrency, workers, storage):
    from petreid.sweep.executors.local import start_local_ray

    benchmark_directory = str(Path(__file__).parent)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [benchmark_directory, os.environ.get("PYTHONPATH")]))
    with start_local_ray(machine):
        from ray import tune

        def run_tune_trial(config):
            from baseline_sweep import run_trial

            result = run_trial(trials[config["trial"]], photos, machine.cpus // concurrency, workers, tune.report)
            return {"result": json.dumps(result)}

        resources = {"cpu": machine.cpus // concurrency, "gpu": min(1, len(machine.gpus) / concurrency)}
        grid = tune.Tuner(
            tune.with_resources(run_tune_trial, resources),
            param_space={"trial": tune.grid_search(range(len(trials)))},
            tune_config=tune.TuneConfig(reuse_actors=True),
            run_config=tune.RunConfig(storage_path=str(storage), verbose=0),
        ).fit()
    if grid.errors:
        raise grid.errors[0]
    return [json.loads(result.metrics["result"]) for result in sorted(grid, key=lambda result: result.config["trial"])]


def main():
    from petreid.config.hardware import detect_hardware

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("photos", "trials", "results"):
        parser.add_argument(name, type=lambda text: Path(text).resolve())
    parser.add_argument("--concurrency", type=int, help="Concurrent trials. Default: one per GPU, or else per core.")
    parser.add_argument("--workers", type=int, help="Workers per DataLoader. Default: 0 without a GPU.")
    arguments, machine = parser.parse_args(), detect_hardware()
    photos = pd.read_parquet(arguments.photos, columns=["path", "identity", "split"])
    trials = json.loads(arguments.trials.read_text())
    concurrency = arguments.concurrency or min(len(trials), len(machine.gpus) or machine.cpus)
    workers = arguments.workers
    if workers is None:
        workers = min(12, machine.cpus // concurrency) if machine.gpus else 0
    results = run_on_tune(trials, photos, machine, concurrency, workers, arguments.results.with_suffix(".tune"))
    arguments.results.write_text(json.dumps({"concurrency": concurrency, "trials": results}))


if __name__ == "__main__":
    main()
