"""The disk cache: hits, damaged entries, eviction, failures, and sharing between processes."""

import errno
import io
import os

import pytest
import torch

import aiotensor
from aiotensor.cache import entry
from harness.ranks import run_ranks
from tests.support.compare import assert_same, raw
from tests.support.forge import saved
from tests.support.samples import MIB, blocks, flipped, model

KEY = bytes(range(32))
INDEX_NBYTES = 3 * 65536  # a load that fetches less than this took its tensors from the cache


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def load(web, cache):
    """A function that loads through the cache. It returns the state and the bytes fetched."""

    def load(name, cache_bytes=None, **options):
        before = web.sent_nbytes
        with aiotensor.sync.Client(cache_dir=cache, cache_bytes=cache_bytes) as client:
            state = aiotensor.sync.load(f"{web.url}/{name}", client=client, **options)
        return state, web.sent_nbytes - before

    return load


def as_pt(state):
    torch.save(state, file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    ("serialize", "options"),
    [
        (saved, {}),
        (saved, {"verify": False}),
        (lambda s: saved(s, key=KEY), {"key": KEY}),
        (as_pt, {}),
    ],
)
def test_a_second_load_and_a_damaged_entry(web, cache, load, serialize, options):
    web.files["/model"] = serialize(model())
    load("model?X-Amz-Signature=1", **options)
    state, nbytes = load("model?X-Amz-Signature=2", **options)
    assert_same(state, model())
    assert nbytes < INDEX_NBYTES
    [file] = cache.glob("*.cache")
    assert (raw(model()["norm"]) in file.read_bytes()) == ("key" not in options)
    for damage in (lambda data: flipped(data, 5 * MIB), lambda data: data[:MIB]):
        file.write_bytes(damage(file.read_bytes()))
        state, nbytes = load("model?X-Amz-Signature=3", **options)
        assert_same(state, model())
        assert nbytes > INDEX_NBYTES > load("model?X-Amz-Signature=4", **options)[1]


@pytest.mark.parametrize(
    ("query", "is_shared"),
    [
        ("sv=2024&se={}&sp=r&sr=b&sig={}", True),
        ("Policy={}&Signature={}&Key-Pair-Id=K", True),
        ("versionId={}&X-Amz-Signature={}", False),
        ("se={}&sp={}", False),
    ],
)
def test_only_a_signature_is_left_out_of_the_key(web, load, query, is_shared):
    web.files["/model"] = saved(blocks(2))
    load(f"model?{query.format(1, 1)}")
    assert (load(f"model?{query.format(2, 2)}")[1] < INDEX_NBYTES) == is_shared


def test_new_content_is_fetched_even_under_the_same_version(web, load):
    web.handler = lambda request: request.serve(headers={"ETag": '"same"'}, conditional=False)
    for seed in (0, 1):
        web.files["/model"] = saved(model(seed))
        assert_same(load("model")[0], model(seed))


def test_bytes_damaged_in_transit_are_not_kept(web, load):
    for good in (saved(model()), as_pt(model())):
        web.files["/model"] = flipped(good, 5 * MIB)
        with pytest.raises(aiotensor.IntegrityError):
            load("model")
        web.files["/model"] = good
        assert_same(load("model")[0], model())


def test_the_least_recently_used_entry_is_evicted(web, cache, load):
    web.files = {f"/{name}": saved(blocks(2)) for name in "abc"} | {"/large": saved(model())}
    cache.mkdir()
    (cache / "notes.txt").write_text("not an entry")
    for name in ("a", "b", "a", "c", "large"):
        load(name, 5 * MIB)
    assert [load(name, 5 * MIB)[1] < INDEX_NBYTES for name in "acb"] == [True, True, False]
    assert sum(file.stat().st_size for file in cache.iterdir()) <= 5 * MIB
    assert (cache / "notes.txt").exists()


def test_a_cache_that_cannot_be_used(web, cache, load, monkeypatch, caplog):
    def disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    web.files["/model"] = saved(model())
    cache.write_text("a file in the way")
    assert_same(load("model")[0], model())
    cache.unlink()
    monkeypatch.setattr(entry, "write_all", disk_full)
    assert_same(load("model")[0], model())
    assert "cannot be used" in caplog.text and "No space" in caplog.text


def load_together(rank, url, cache, rank_0_dies):
    """Load in one of several processes. With `rank_0_dies`, rank 0 exits during its load."""

    def progress(done, total):
        if rank_0_dies and rank == 0 and done:
            os._exit(1)

    torch.distributed.barrier()
    with aiotensor.sync.Client(cache_dir=cache) as client:
        assert_same(aiotensor.sync.load(url, client=client, progress=progress), blocks(8, 5 * MIB))
    return "same"


@pytest.mark.parametrize("rank_0_dies", [False, True])
def test_four_processes_download_once(web, cache, rank_0_dies):
    web.files["/model"] = file = saved(blocks(8, 5 * MIB))
    results = run_ranks(4, load_together, f"{web.url}/model", cache, rank_0_dies)
    first_survivor = 1 if rank_0_dies else 0
    assert results[first_survivor:] == ["same"] * (4 - first_survivor)
    assert rank_0_dies or web.sent_nbytes <= 1.1 * len(file)
