"""Encrypted checkpoints: kinds of keys, tampering, `rekey`, `expect` and the golden file."""

import asyncio
import base64
import hmac
import io
import json
import struct
import traceback

import blake3
import msgspec
import pytest
import torch
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.argon2 import Argon2id
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

import aiotensor
from aiotensor.pipeline import keyring
from examples.kms_provider import KmsProvider
from tests import golden
from tests.support.compare import assert_same, raw
from tests.support.forge import saved, with_index
from tests.support.samples import MIB, blocks, flipped, model, noise

KEY, OTHER = bytes(range(32)), bytes(range(1, 33))
URL = "test://model"


def cheap_passphrase(text):
    return aiotensor.Passphrase(text, memory_bytes=64 << 10, iterations=1)


class Provider:
    def __init__(self, key):
        self._cipher = AESGCM(key)

    async def wrap(self, key):
        return (nonce := aiotensor.generate_key()[:12]) + self._cipher.encrypt(nonce, key, None)

    async def unwrap(self, wrapped):
        return self._cipher.decrypt(wrapped[:12], wrapped[12:], None)


def split_file(file):
    """Return the data, the index and the key block of an .aiot file."""
    offset, nbytes = struct.unpack_from("<QQ", file, len(file) - 64)
    return file[:offset], file[offset : offset + nbytes], file[offset + nbytes : -64]


def join_file(data, index, keys):
    """Assemble a file with a valid trailer, which anyone can compute without a key."""
    places = struct.pack("<QQQ", len(data), len(index), len(keys))
    return data + index + keys + places + blake3.blake3(index + keys).digest() + data[:8]


async def test_whole_selected_and_sliced_on_every_store(folder):
    state = model() | {"none": torch.empty(3, 0), "one": torch.tensor(1), "step": 3}
    before = {name: tensor.clone() for name, tensor in model().items()}
    receipt = await aiotensor.save(state, url := f"{folder}/model", key=KEY)
    assert_same({name: state[name] for name in before}, before)
    assert_same(await aiotensor.load(url, key=KEY), state)
    rows = slice(300_000, 1_500_000, 3)
    part = await aiotensor.load(url, key=KEY, select="embed", slices={"embed": (rows,)})
    assert_same(part, {"embed": state["embed"][rows]})
    rekeyed = await aiotensor.rekey(url, key=KEY, new_key=OTHER)
    assert rekeyed == receipt
    assert_same(await aiotensor.load(url, key=OTHER), state)
    with pytest.raises(aiotensor.WrongKeyError):
        await aiotensor.load(url, key=KEY)


@pytest.mark.parametrize("budget", [4096, 3 * MIB])
@pytest.mark.parametrize("state", [{}, model() | blocks(40, 1001)])
async def test_small_budgets(store, budget, state):
    async with aiotensor.Client(max_inflight_bytes=budget) as client:
        await aiotensor.save(state, URL, key=KEY, client=client)
        assert_same(await aiotensor.load(URL, key=KEY, client=client), state)
        await aiotensor.verify(URL, key=KEY, client=client)


async def test_each_slot_opens_the_file_and_a_wrong_key_fetches_no_data(store):
    keys = [KEY, cheap_passphrase("caf\u00e9"), Provider(OTHER), Provider(KEY)]
    await aiotensor.save(model(), URL, key=keys)
    for key in (*keys, cheap_passphrase("cafe\u0301"), [OTHER, cheap_passphrase("no"), KEY]):
        assert_same(await aiotensor.load(URL, key=key), model())
    for key in (None, OTHER, cheap_passphrase("no"), Provider(bytes(32))):
        store.reads.clear()
        with pytest.raises(aiotensor.WrongKeyError, match=URL):
            await aiotensor.load(URL, key=key)
        assert store.read_nbytes <= 2 * 65536


async def test_the_file_reveals_no_names_metadata_or_digest():
    state = {"secret.name": torch.zeros(1001, dtype=torch.uint8), "b": torch.zeros(MIB)}
    file = saved(state, key=KEY, metadata={"secret": "value"})
    async with aiotensor.open(io.BytesIO(file), key=KEY) as checkpoint:
        digest = bytes.fromhex(checkpoint.digest.removeprefix("blake3:"))
    for needle in (b"secret", b"uint8", b"xxh3", bytes(12), KEY, digest):
        assert needle not in file[16:-64]
    assert file[16:1000] != saved(state, key=KEY)[16:1000]


@pytest.mark.parametrize("verify", [True, False])
async def test_every_changed_byte_and_every_cut_is_an_error(small_chunks, verify):
    file = saved({"a": noise(130), "b": noise(5)}, key=[KEY, OTHER])
    changed = [flipped(file, position, position % 8) for position in range(len(file))]
    rehashed = [join_file(*split_file(flipped(file, at))) for at in range(len(file) - 64)]
    async with aiotensor.Client() as client:
        for damaged in [*changed, *rehashed, *(file[:n] for n in range(0, len(file), 7))]:
            with pytest.raises(aiotensor.AiotensorError):
                await aiotensor.load(io.BytesIO(damaged), key=KEY, verify=verify, client=client)


@pytest.mark.parametrize("attack", ["swap", "splice", "drop", "other index"])
async def test_moved_chunks(small_chunks, attack):
    data, index, keys = split_file(saved({"a": noise(192)}, key=KEY))
    other = split_file(saved({"a": noise(192)}, key=KEY))
    forged = {
        "swap": (data[:16] + data[80:144] + data[16:80] + data[144:], index, keys),
        "splice": (data[:80] + other[0][80:], index, keys),
        "drop": (data[:144], index, keys),
        "other index": (data, *other[1:]),
    }[attack]
    with pytest.raises(aiotensor.IntegrityError):
        await aiotensor.load(io.BytesIO(join_file(*forged)), key=KEY, verify=False)


async def test_a_plaintext_index_cannot_splice_encrypted_files(tmp_path):
    for name in "ab":
        await aiotensor.save({name: torch.ones(1)}, tmp_path / name, key=KEY)
    (index := tmp_path / "model.aiot").write_text('{"weight_map": {"a": "a", "b": "b"}}')
    with pytest.raises(aiotensor.WrongKeyError):
        await aiotensor.load(index, key=KEY)


async def test_shards_move_to_a_fresh_key_and_the_old_ones_are_pruned(path):
    await aiotensor.save(blocks(2, 8), path, key=KEY, max_shard_bytes=8)
    before = set(path.parent.iterdir())
    await aiotensor.convert(path, path, key=KEY, new_key=OTHER, max_shard_bytes=8, prune=True)
    assert before & set(path.parent.iterdir()) == {path}
    assert_same(await aiotensor.load(path, key=OTHER), blocks(2, 8))


def test_no_frame_of_an_error_holds_a_key(path):
    aiotensor.sync.save({}, path, key=KEY)
    for attempt in (
        lambda: aiotensor.sync.load(path, key=OTHER),
        lambda: aiotensor.sync.open(path, key=OTHER).__enter__(),
        lambda: aiotensor.sync.create(path, key=OTHER, overwrite=False).__enter__(),
        lambda: aiotensor.sync.start_save(object(), path, key=OTHER),
    ):
        with pytest.raises((aiotensor.AiotensorError, TypeError)) as raised:
            attempt()
        for frame, _ in traceback.walk_tb(raised.value.__traceback__.tb_next):
            assert repr(OTHER) not in repr(frame.f_locals), frame


async def test_a_module_gets_no_unauthenticated_byte(store):
    module = torch.nn.Linear(1024, 1024, bias=False)
    before = module.weight.detach().clone()
    await aiotensor.save({"weight": torch.ones(1024, 1024)}, URL, key=KEY)
    store.objects[URL] = flipped(store.objects[URL], 3 * MIB + 100)
    with pytest.raises(aiotensor.IntegrityError):
        await aiotensor.load_into(module, URL, key=KEY)
    assert ((module.weight == 1) | (module.weight == before)).all()


async def test_refusals(store, path):
    await aiotensor.save(model(), URL)
    with pytest.raises(aiotensor.WrongKeyError, match="not encrypted"):
        await aiotensor.load(URL, key=KEY)
    with pytest.raises(ValueError, match="cannot honour key"):
        await aiotensor.save(model(), path.with_suffix(".safetensors"), key=KEY)
    for key in ("hunter2", b"hunter2", [], [[KEY]], False):
        with pytest.raises((TypeError, ValueError)) as raised:
            await aiotensor.save({}, path, key=key)
        assert "hunter2" not in "".join(traceback.format_exception_only(raised.value))
    with pytest.raises(ValueError, match="slots"):
        await aiotensor.save({}, path, key=[KEY] * 17)
    assert not list(path.parent.iterdir())
    assert "hunter2" not in repr(aiotensor.Passphrase("hunter2"))


@pytest.mark.parametrize(
    ("iterations", "memory_kib"), [(1, 1 << 40), (1 << 30, 64), (100, 1 << 20)]
)
async def test_a_file_that_asks_for_too_much_work(iterations, memory_kib):
    data, index, keys = split_file(saved({}, key=cheap_passphrase("a")))
    block = msgspec.msgpack.decode(keys[:-32])
    block["slots"][0][4:6] = iterations, memory_kib
    forged = join_file(data, index, msgspec.msgpack.encode(block) + keys[-32:])
    with pytest.raises(aiotensor.LimitError, match="Argon2"):
        await aiotensor.load(io.BytesIO(forged), key=cheap_passphrase("a"))


async def test_a_client_derives_a_passphrase_once(store, monkeypatch):
    calls, derive = [], keyring._argon2id
    monkeypatch.setattr(keyring, "_argon2id", lambda *args: calls.append(1) or derive(*args))
    async with aiotensor.Client() as client:
        for url in (URL, "test://other"):
            await aiotensor.save({}, url, key=cheap_passphrase("a"), client=client)
            await asyncio.gather(
                *(aiotensor.load(url, key=cheap_passphrase("a"), client=client) for _ in "abc")
            )
    assert len(calls) == 1


async def test_rekey_does_not_undo_a_save_that_races_it(folder):
    await aiotensor.save(model(), url := f"{folder}/model", key=KEY)

    def save_meanwhile(done, total):
        if done == total:
            aiotensor.sync.save({"newer": 1}, url, key=KEY)

    with pytest.raises(aiotensor.SourceChangedError):
        await aiotensor.rekey(url, key=KEY, new_key=OTHER, progress=save_meanwhile)
    assert await aiotensor.load(url, key=KEY) == {"newer": 1}


async def test_rekey_copies_the_ciphertext_and_refuses_what_it_cannot_do(path):
    await aiotensor.save(model(), path, key=KEY)
    before = path.read_bytes()
    for key, new_key, error in [(OTHER, KEY, aiotensor.WrongKeyError), (KEY, None, ValueError)]:
        with pytest.raises(error):
            await aiotensor.rekey(path, key=key, new_key=new_key)
    assert path.read_bytes() == before
    await aiotensor.rekey(path, key=KEY, new_key=[OTHER, cheap_passphrase("a")])
    assert split_file(path.read_bytes())[:2] == split_file(before)[:2]
    assert_same(await aiotensor.load(path, key=cheap_passphrase("a")), model())


async def test_expect(store):
    digest = (await aiotensor.save(model(), URL, checksum="blake3")).digest
    assert_same(await aiotensor.load(URL, expect=digest), model())
    file = store.objects[URL]
    for other in (
        saved(model(1), checksum="blake3"),
        saved(model(), format="safetensors"),
        with_index(file, metadata={"a": "b"}),
        flipped(file, MIB),
        file[:-1],
    ):
        with pytest.raises(aiotensor.IntegrityError):
            await aiotensor.load(io.BytesIO(other), expect=digest)
    with pytest.raises(ValueError, match="verify=False"):
        await aiotensor.load(URL, expect=digest, verify=False)
    weak = (await aiotensor.save(model(), URL)).digest
    with pytest.raises(aiotensor.IntegrityError, match="checksum='blake3'"):
        await aiotensor.load(URL, expect=weak)


async def test_the_kms_example(web, store):
    def kms(request):
        sent = json.loads(request.rfile.read(int(request.headers["Content-Length"])))
        cipher = AESGCM(sent["KeyId"].encode().ljust(32))
        steps = {"Plaintext": ("CiphertextBlob", cipher.encrypt)}
        steps["CiphertextBlob"] = ("Plaintext", cipher.decrypt)
        [(given, (answer, apply))] = [step for step in steps.items() if step[0] in sent]
        try:
            value = base64.b64encode(apply(bytes(12), base64.b64decode(sent[given]), None))
            request.reply(200, body=json.dumps({answer: value.decode()}).encode())
        except InvalidTag:
            request.reply(400, body=b'{"__type": "IncorrectKeyException"}')

    web.handler = kms
    first, second = (KmsProvider(name, endpoint_url=web.url) for name in ("one", "two"))
    await aiotensor.save(model(), URL, key=[first, second])
    assert_same(await aiotensor.load(URL, key=second), model())
    web.handler = lambda request: request.reply(400, body=b'{"__type": "AccessDeniedException"}')
    with pytest.raises(aiotensor.AccessError, match="AccessDenied"):
        await aiotensor.load(URL, key=first)
    first.close()
    second.close()


@pytest.mark.parametrize("key", [KEY, aiotensor.Passphrase("golden \u00e9")])
async def test_the_golden_file(key):
    loaded = await aiotensor.load(golden.FOLDER / "v1_encrypted.aiot", key=key)
    assert_same(loaded, golden.checkpoint())


@pytest.mark.parametrize("number", [0, 1])
def test_the_golden_file_by_the_security_page_alone(number):
    def subkey(key, purpose, salt=None):
        return HKDF(SHA256(), 32, salt, b"aiotensor 1 " + purpose).derive(key)

    file = (golden.FOLDER / "v1_encrypted.aiot").read_bytes()
    _, sealed_index, block = split_file(file)
    keys = msgspec.msgpack.decode(block[:-32])
    kind, salt, wrapped, *argon2 = keys["slots"][number]
    secret = KEY
    if kind == "argon2id":
        cost = dict(zip(("salt", "iterations", "memory_cost", "lanes"), argon2, strict=True))
        secret = Argon2id(length=32, **cost).derive("golden \u00e9".encode())
    file_key = AESGCM(subkey(secret, b"slot", salt)).decrypt(bytes(12), wrapped, None)
    assert keys["commitment"] == subkey(file_key, b"commitment")
    assert block[-32:] == hmac.digest(subkey(file_key, b"slots"), block[:-32], "sha256")
    index = AESGCM(subkey(file_key, b"index")).decrypt(bytes(12), sealed_index, file[:16])
    index = msgspec.msgpack.decode(index)

    chunk, found = 0, []
    for dtype, shape, offset, _ in index["tensors"]:
        end = (offset or 0) + torch.Size(shape).numel() * getattr(torch, dtype).itemsize
        found.append(b"")
        for start in range(offset or 0, end, index["chunk_nbytes"]):
            sealed = file[start : min(start + index["chunk_nbytes"], end)]
            sealed += index["tags"][16 * chunk :][:16]
            nonce = chunk.to_bytes(12, "little")
            found[-1] += AESGCM(subkey(file_key, b"data")).decrypt(nonce, sealed, None)
            chunk += 1
    expected = [raw(tensor) for tensor in golden.checkpoint()["model"].values()][:-1]
    assert found[: len(expected)] == expected
