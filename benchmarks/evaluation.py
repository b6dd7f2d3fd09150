"""Benchmark retrieval, scoring and re-ranking at PetFace's size, on random embeddings.

    pip install --no-deps torchreid    # For the comparisons with it, which are otherwise skipped.
    python benchmarks/evaluation.py

Times are CPU seconds on one thread. Memory is the peak allocation beyond the inputs. The comparisons with other
libraries use 4,000 queries and 4,000 gallery photos of 800 animals.
"""

import runpy
import time
import tracemalloc
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from pytorch_metric_learning.distances import CosineSimilarity
from pytorch_metric_learning.evaluation import AccuracyCalculator, CustomKNN
from threadpoolctl import threadpool_limits

from petreid.evaluation.reranking import rerank
from petreid.evaluation.retrieval import retrieval_metrics
from petreid.evaluation.scoring import score_trial
from petreid.evaluation.similarity import Floats

PETFACE_ANIMAL_COUNT = 14_716
EMBEDDING_DIM = 512


def sample_embeddings(centroids: Floats, rng: np.random.Generator) -> Floats:
    """Return one unit embedding per centroid, with noise that puts Rank-1 near PetFace's."""
    rows = centroids + 2.1 * rng.standard_normal(centroids.shape, np.float32)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    return rows


def measure_cpu_seconds(function: Callable[[], object]) -> float:
    start_time = time.process_time()
    function()
    return time.process_time() - start_time


def measure_peak_gb(function: Callable[[], object]) -> float:
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e9


def benchmark_retrieval(query: Floats, gallery: Floats) -> dict[str, float]:
    ids = np.arange(PETFACE_ANIMAL_COUNT)
    matmul_seconds = measure_cpu_seconds(lambda: query @ gallery.T)
    retrieval_seconds = measure_cpu_seconds(lambda: retrieval_metrics(query, gallery, ids, ids))
    large_gallery, large_ids = np.tile(gallery, (10, 1)), np.arange(10 * PETFACE_ANIMAL_COUNT)
    return {
        "retrieval_seconds": retrieval_seconds,
        "retrieval_over_matrix_product": retrieval_seconds / matmul_seconds,
        "retrieval_gb": measure_peak_gb(lambda: retrieval_metrics(query, gallery, ids, ids)),
        # The block size does not depend on the query count, so 1,000 queries reach the peak.
        "retrieval_ten_times_the_gallery_gb": measure_peak_gb(
            lambda: retrieval_metrics(query[:1000], large_gallery, ids[:1000], large_ids)
        ),
    }


def benchmark_scoring(query: Floats, gallery: Floats) -> dict[str, float]:
    table = pd.DataFrame(
        {
            "identity": np.tile(np.arange(PETFACE_ANIMAL_COUNT), 2),
            "digest": np.arange(2 * PETFACE_ANIMAL_COUNT),
            "split": np.repeat(["query", "gallery"], PETFACE_ANIMAL_COUNT),
        }
    ).assign(source="dogs", species=None, group=None, day=None)
    return {"all_scores_seconds": measure_cpu_seconds(lambda: score_trial(table, {"query": query, "gallery": gallery}))}


def load_torchreid_function(file: str, name: str) -> Callable | None:
    """Load a function without importing torchreid, which has more dependencies: `file` needs only NumPy."""
    spec = find_spec("torchreid")
    return runpy.run_path(str(next(Path(spec.origin).parent.rglob(file))))[name] if spec else None


def compare_retrieval(query: Floats, gallery: Floats, ids: np.ndarray) -> dict[str, float]:
    calculator = AccuracyCalculator(
        ("mean_average_precision",), knn_func=CustomKNN(CosineSimilarity()), device=torch.device("cpu")
    )
    baselines = {"pml": lambda: calculator.get_accuracy(query, ids, gallery, ids)}
    if evaluate := load_torchreid_function("rank.py", "eval_market1501"):
        baselines["torchreid"] = lambda: evaluate(-query @ gallery.T, ids, ids, 0 * ids, 0 * ids + 1, 10)
    petreid_seconds = measure_cpu_seconds(lambda: retrieval_metrics(query, gallery, ids, ids))
    return {
        f"retrieval_speedup_over_{name}": measure_cpu_seconds(function) / petreid_seconds
        for name, function in baselines.items()
    }


def compare_reranking(query: Floats, gallery: Floats) -> dict[str, float]:
    """Time both implementations from the embeddings to the top 100 indices."""
    if not (re_ranking := load_torchreid_function("rerank.py", "re_ranking")):
        return {}
    rankings = {}

    def rerank_with_torchreid() -> None:
        pairs = (query, gallery), (query, query), (gallery, gallery)
        distances = re_ranking(*(np.sqrt(np.maximum(2 - 2 * (a @ b.T), 0)) for a, b in pairs))
        rankings["torchreid"] = distances.argsort(axis=1)[:, :100]

    petreid_seconds = measure_cpu_seconds(lambda: rankings.update(petreid=rerank(query, gallery)))
    return {
        "rerank_4000_seconds": petreid_seconds,
        "rerank_speedup_over_torchreid": measure_cpu_seconds(rerank_with_torchreid) / petreid_seconds,
        "rerank_top_10_shared_with_torchreid": float(
            (rankings["petreid"][:, :10] == rankings["torchreid"][:, :10]).mean()
        ),
    }


def run_benchmark() -> dict[str, float]:
    rng = np.random.default_rng(0)
    centroids = rng.standard_normal((PETFACE_ANIMAL_COUNT, EMBEDDING_DIM), np.float32)
    query, gallery = sample_embeddings(centroids, rng), sample_embeddings(centroids, rng)
    ids = np.arange(800).repeat(5)
    subset = sample_embeddings(centroids[ids], rng), sample_embeddings(centroids[ids], rng)
    torch.set_num_threads(1)
    with threadpool_limits(1):
        metrics = benchmark_retrieval(query, gallery) | benchmark_scoring(query, gallery)
        metrics |= compare_retrieval(*subset, ids) | compare_reranking(*subset)
        return metrics | {"rerank_petface_gb": measure_peak_gb(lambda: rerank(query, gallery))}


if __name__ == "__main__":
    for name, value in run_benchmark().items():
        print(f"{name:40} {value:.3f}")
