"""`save` with `base`, and loads that follow the chain."""

import errno
import os
import shutil
import tempfile

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import aiotensor
from aiotensor import FormatError, IntegrityError, LimitError, NotFoundError, sync
from aiotensor.format import limits
from tests.deltas.states import KEY, module_of, save_chain, state_of, stepped, versions, weights
from tests.support.compare import assert_same
from tests.support.forge import index_of, with_index
from tests.support.samples import MIB, flipped, noise

OTHER_KEY = bytes(32)
_KINDS = [torch.bfloat16, torch.float32, torch.float64, torch.complex128, torch.int8]
_NAMES = st.sampled_from("abc")
_BITS = st.sampled_from([0x00, 0x80, 0xFF, 0x7F, 0x01, 0xC1])  # these make NaNs and negative zeros
_CHANGES = st.one_of(
    st.tuples(st.just("create"), _NAMES, st.sampled_from(_KINDS), st.sampled_from([0, 1, 24, 90])),
    st.tuples(st.just("write"), _NAMES, st.lists(st.tuples(st.integers(0, 2000), _BITS))),
    st.tuples(st.just("fill"), _NAMES, _BITS),
    st.tuples(st.sampled_from(["remove", "reshape", "tie"]), _NAMES),
)


def changed(state, changes):
    state = {name: tensor.clone() for name, tensor in state.items()}
    for kind, name, *details in changes:
        if kind == "create":
            state[name] = noise(details[1], details[0], seed=len(changes))
        elif name not in state or not state[name].numel():
            continue
        elif kind == "remove":
            del state[name]
        elif kind == "reshape":
            state[name] = state[name].view(-1, 1)
        elif kind == "tie":
            state["tied"] = state[name]
        else:
            bits = state[name].view(-1).view(torch.uint8)
            for position, value in details[0] if kind == "write" else [(None, details[0])]:
                bits[position and position % len(bits)] = value
    return state


@settings(max_examples=60)
@given(st.lists(st.lists(_CHANGES, max_size=4), min_size=1, max_size=4), st.booleans(), st.data())
def test_any_sequence_of_changes_comes_back(small_chunks, steps, compress, data):
    states = [{"a": torch.zeros(90).bfloat16(), "b": noise(90, torch.float32)}]
    for changes in steps:
        states.append(changed(states[-1], changes))
    key = data.draw(st.sampled_from([None, KEY]))
    with tempfile.TemporaryDirectory() as folder:
        urls = save_chain(folder, states, compress=compress, key=key)
        assert_same(sync.load(urls[-1], key=key), states[-1])
        module, older = module_of(states[-1]), data.draw(st.sampled_from(states))
        for name, tensor in state_of(module).items():
            if name in older and (older[name].shape, older[name].dtype) == (
                tensor.shape,
                tensor.dtype,
            ):
                tensor.copy_(older[name])
        sync.load_into(module, urls[-1], patch=True, atomic=True, key=key)
        assert_same(state_of(module), states[-1])


@pytest.mark.parametrize("key", [None, KEY])
def test_a_chain_on_every_store(folder, key):
    states = versions(3)
    urls = save_chain(folder, states, key=key)
    for url, state in zip(urls, states, strict=True):
        assert_same(sync.load(url, key=key), state)
    with sync.open(urls[2], key=key) as checkpoint:
        assert checkpoint.bases == ["1.aiot", "0.aiot"]


def test_only_changes_cost_anything(tmp_path):
    state = weights()
    rewritten = state | {"layer": noise(MIB // 2, torch.bfloat16)}
    urls = save_chain(tmp_path, [state, state, stepped(state), state, rewritten])
    _, same, small, _, whole = map(os.path.getsize, urls)
    assert same < 1000 and small < 0.02 * 4 * MIB and MIB < whole < MIB + 1000
    os.remove(urls[0])
    assert_same(sync.load(urls[4], select="layer"), {"layer": rewritten["layer"]})


def test_a_save_fetches_only_the_chunks_that_changed(tmp_path):
    state = weights()
    [base] = save_chain(tmp_path, [state])
    state["embed"][0] += 1
    with sync.Client() as client:
        sync.save(state, tmp_path / "next.aiot", base=base, client=client)
    assert client.stats.bytes_read < 1.2 * MIB


def test_plain_values_files_and_a_new_checksum(tmp_path):
    files = {"tokenizer.json": bytes(noise(70_000).numpy())}
    sync.save(weights() | {"step": 1}, tmp_path / "a.aiot", files=files)
    state, options = stepped(weights()) | {"step": 2}, {"files": files, "checksum": "blake3"}
    receipt = sync.start_save(
        state, tmp_path / "b.aiot", base=tmp_path / "a.aiot", **options
    ).wait()
    assert_same(sync.load(receipt.url, expect=receipt.digest), state)
    assert sync.verify(receipt.url).files == list(files)
    assert index_of((tmp_path / "b.aiot").read_bytes())["sizes"][-1] == 0
    assert sync.unpack(receipt.url, tmp_path / "out") == list(files)
    assert (tmp_path / "out/tokenizer.json").read_bytes() == files["tokenizer.json"]


def test_a_missing_or_replaced_base_is_named(tmp_path):
    first, second, third = save_chain(tmp_path, versions(3, 1000))
    for replace in (
        lambda: sync.save(weights(1000, seed=5), first),
        lambda: sync.save(weights(1000), first, key=KEY),
        lambda: shutil.copy(second, first),
        lambda: open(first, "w").close(),
    ):
        replace()
        with pytest.raises(IntegrityError, match=r"base '0.aiot' .*replaced"):
            sync.load(third)
    os.remove(first)
    for call in (sync.load, sync.verify, lambda url: sync.save({}, tmp_path / "x.aiot", base=url)):
        with pytest.raises(NotFoundError, match=r"base '0\.aiot' is missing"):
            call(third)


def test_a_damaged_base_stops_the_save(tmp_path):
    [base] = save_chain(tmp_path, [weights()])
    (tmp_path / "0.aiot").write_bytes(flipped((tmp_path / "0.aiot").read_bytes(), MIB))
    with pytest.raises(IntegrityError, match="the base is damaged"):
        sync.save(stepped(weights()), tmp_path / "1.aiot", base=base)
    assert os.listdir(tmp_path) == ["0.aiot"]


def test_a_delta_never_replaces_its_bases(tmp_path, monkeypatch):
    states = versions(2, 1000)
    first, second = save_chain(tmp_path, states)
    (tmp_path / "link.aiot").symlink_to("0.aiot")
    monkeypatch.chdir(tmp_path)
    for url in (first, second, "./0.aiot", "link.aiot"):
        with pytest.raises(ValueError, match="one of its own bases"):
            sync.save(states[0], url, base=second)
    with pytest.raises(ValueError, match="in the folder"):
        sync.save(states[0], tmp_path / "sub/2.aiot", base=second)
    assert_same(sync.load(second), states[1])


def test_a_delta_never_replaces_a_shard_of_its_bases(tmp_path):
    old, new = versions(2, 1000)
    first, second = tmp_path / "0.aiot", tmp_path / "1.aiot"
    sync.save(old, first, max_shard_bytes=2000)
    sync.save(new, second, base=first)
    for base in (first, second):
        with pytest.raises(ValueError, match="one of its own bases"):
            sync.save(new, min(tmp_path.glob("0-*.aiot")), base=base)
    assert_same(sync.load(second), new)


@pytest.mark.parametrize("chain_length", [1, 2])
def test_a_pruning_delta_spares_the_shards_of_its_bases(tmp_path, chain_length):
    old, new, newest = versions(3, 1000)
    path, base = tmp_path / "model.aiot", tmp_path / "0.aiot"
    sync.save(old, path, max_shard_bytes=2000)
    base.write_bytes(path.read_bytes())  # both indexes now list the same shards
    if chain_length == 2:
        base = sync.save(new, tmp_path / "1.aiot", base=base).url
    for state in (new, newest):
        sync.save(state, path, base=base, prune=True)
        assert_same(sync.load(path), state)
    sync.save(old, path, prune=True)
    assert_same(sync.load(tmp_path / "0.aiot"), old)


def test_a_missing_shard_is_named_with_its_base(tmp_path):
    old, new = versions(2, 1000)
    sync.save(old, tmp_path / "0.aiot", max_shard_bytes=2000)
    sync.save(new, tmp_path / "1.aiot", base=tmp_path / "0.aiot")
    (shard := min(tmp_path.glob("0-*.aiot"))).unlink()
    with pytest.raises(NotFoundError, match=rf"1\.aiot: .*base '0\.aiot' is missing.*{shard.name}"):
        sync.load(tmp_path / "1.aiot")


def test_a_link_to_the_base_can_be_moved(tmp_path):
    old, new = versions(2, 1000)
    save_chain(tmp_path, [old])
    (latest := tmp_path / "latest.aiot").symlink_to("0.aiot")
    sync.save(new, tmp_path / "1.aiot", base=latest)
    latest.unlink()
    latest.symlink_to("1.aiot")
    assert_same(sync.load(latest), new)


@pytest.mark.parametrize("name", ["a\\b.aiot", "a::b.aiot", "a\N{NO-BREAK SPACE}b.aiot"])
def test_a_base_that_a_load_would_refuse_stops_the_save(tmp_path, name):
    [base] = save_chain(tmp_path, [weights(1000)])
    os.rename(base, tmp_path / name)
    with pytest.raises(ValueError, match="rename the base"):
        sync.save(weights(1000), tmp_path / "1.aiot", base=tmp_path / name)
    assert os.listdir(tmp_path) == [name]


def test_a_file_object_has_no_bases(tmp_path):
    _, delta = save_chain(tmp_path, versions(2, 1000))
    with open(delta, "rb") as file, pytest.raises(FormatError, match=r"'0\.aiot'; pass its path"):
        sync.load(file)


def test_a_denied_base_is_explained(tmp_path, monkeypatch):
    base, delta = save_chain(tmp_path, versions(2, 1000))

    def deny_base(path, *args, open=os.open, **options):
        if path == base:
            raise PermissionError(errno.EACCES, "Permission denied")
        return open(path, *args, **options)

    monkeypatch.setattr(os, "open", deny_base)
    with pytest.raises(aiotensor.AccessError, match=r"0\.aiot: this is the base of a delta"):
        sync.load(delta)


def test_a_chain_has_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "BASES", 2)
    with pytest.raises(LimitError, match="bases"):
        save_chain(tmp_path, versions(4, 1000))
    assert len(os.listdir(tmp_path)) == 3


def test_a_delta_survives_rekeying_and_moving(tmp_path):
    states = versions(2, 1000)
    urls = save_chain(tmp_path / "here", states, key=KEY)
    for url in urls:
        sync.rekey(url, key=KEY, new_key=OTHER_KEY)
    shutil.move(tmp_path / "here", tmp_path / "there")
    assert_same(sync.load(tmp_path / "there/1.aiot", key=OTHER_KEY), states[1])


def test_a_plaintext_delta_cannot_give_away_the_key_of_its_base(tmp_path):
    [base] = save_chain(tmp_path, [weights(1000)], key=KEY)
    with pytest.raises(aiotensor.WrongKeyError):
        sync.save(weights(1000), tmp_path / "1.aiot", base=base)


@pytest.mark.parametrize("name", ["../0.aiot", "/0.aiot", "sub/0.aiot", "", "1.aiot"])
def test_a_forged_base_is_refused(tmp_path, name):
    save_chain(tmp_path, versions(2, 1000))
    file = (tmp_path / "1.aiot").read_bytes()
    [[_, digest, key]] = index_of(file)["bases"]
    (tmp_path / "1.aiot").write_bytes(with_index(file, bases=[[name, digest, key]]))
    with pytest.raises((FormatError, IntegrityError)):
        sync.load(tmp_path / "1.aiot")


@pytest.mark.parametrize(
    "origins", [[1, 0, 2, None], [-1, 1, 2, None], [0, 1, 9, None], [0, 1, 1, None], [None] * 4]
)
def test_forged_origins_are_refused(tmp_path, origins):
    save_chain(tmp_path, versions(2, 1000))
    path = tmp_path / "1.aiot"
    path.write_bytes(with_index(path.read_bytes(), origins=origins))
    with pytest.raises(FormatError):
        sync.load(path)
