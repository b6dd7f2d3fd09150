import numpy as np
import pytest

from petreid.store.cache import Cache, measure_disk_usage
from petreid.store.shards import ShardStore, _map_shard

KEYS = [index.to_bytes(16, "little") for index in range(200)]
ROWS = np.random.default_rng(0).normal(size=(200, 2, 50)).astype(np.float32)
CORRUPTIONS = {
    "truncated": lambda content: content[: len(content) // 2],
    "empty": lambda content: b"",
    "zeroed tail": lambda content: content[:-100] + bytes(100),
}


class Reader:
    """Simulates a separate process that uses the cache, and counts the rows that it computes."""

    def __init__(self, cache):
        _map_shard.cache_clear()
        self.shards, self.computed_count = ShardStore(cache, "features", "key", (2, 50), np.float32), 0

    def compute_rows(self, indices):
        self.computed_count += len(indices)
        return ROWS[indices]

    def read_rows(self):
        """Store, fetch and verify all rows, and return the number computed so far."""
        self.shards.store_missing(KEYS, self.compute_rows)
        np.testing.assert_array_equal(self.shards.fetch_rows(KEYS, self.compute_rows), ROWS)
        return self.computed_count


def test_shard_store_computes_rows_once(tmp_path):
    assert [Reader(Cache(tmp_path)).read_rows() for _ in range(2)] == [200, 0]


def test_shard_store_computes_rows_beyond_max_gb_without_storing_them(tmp_path):
    cache = Cache(tmp_path, max_gb=40_000 / 1e9)
    assert Reader(cache).read_rows() == 200
    assert 0 < measure_disk_usage(tmp_path) <= 40_000
    assert 0 < Reader(cache).read_rows() < 200


def test_store_missing_skips_rows_that_a_concurrent_writer_stored(tmp_path):
    slow_reader, fast_reader = Reader(Cache(tmp_path)), Reader(Cache(tmp_path))

    def compute_after_fast_reader(indices):
        fast_reader.read_rows()
        return slow_reader.compute_rows(indices)

    slow_reader.shards.store_missing(KEYS, compute_after_fast_reader)
    assert slow_reader.read_rows() <= 64


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("suffix", ["rows", "index"])
def test_shard_store_rebuilds_a_corrupt_file(tmp_path, suffix, corruption):
    Reader(Cache(tmp_path)).read_rows()
    path = next(tmp_path.rglob(f"*.{suffix}"))
    path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))
    assert Reader(Cache(tmp_path)).read_rows() > 0
    Reader(Cache(tmp_path)).read_rows()
    assert Reader(Cache(tmp_path)).read_rows() == 0
