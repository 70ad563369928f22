"""`sign` and `trust`, and forgeries that must not pass."""

import hashlib
import io
import json
import os
import pickle

import blake3
import msgspec
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed448
from torch.distributed import checkpoint as dcp

import aiotensor
from aiotensor import FormatError, IntegrityError, sync
from aiotensor.cli import main
from aiotensor.distributed import StorageReader, StorageWriter
from aiotensor.format.native import signature
from tests import golden
from tests.deltas.states import KEY, module_of, save_chain, versions, weights
from tests.golden.coded import ED25519, P256, public_bytes
from tests.support.compare import assert_same
from tests.support.forge import index_of, saved, with_index
from tests.support.samples import MIB, flipped

URL = "test://model"
TRUST = ED25519.public_key()
CONTEXT = b"aiotensor checkpoint signature 1\0"


def load(file, **options):
    return sync.load(io.BytesIO(file), **options)


@pytest.mark.parametrize(
    "key", [ED25519, P256, *(ec.derive_private_key(7, c) for c in (ec.SECP384R1(), ec.SECP521R1()))]
)
def test_every_kind_of_key(key, path):
    receipt = sync.save(weights(1000), path, sign=key)
    assert receipt.nbytes == path.stat().st_size
    assert receipt.digest == sync.save(weights(1000), io.BytesIO(), checksum="blake3").digest
    pem = public_bytes(key)
    edited = "\ufeff# the trainer\r\n" + (public_bytes(P256) + pem).decode().replace("\n", "\r\n")
    for trust in (None, key.public_key(), pem, [P256.public_key(), pem.decode()], edited):
        assert_same(sync.load(path, trust=trust, expect=receipt.digest), weights(1000))
    der = public_bytes(key, serialization.Encoding.DER)
    assert sync.verify(path).signer == f"sha256:{hashlib.sha256(der).hexdigest()}"


@pytest.mark.parametrize("options", [{}, {"sign": P256}, {"format": "safetensors"}])
async def test_every_call_refuses_another_signer_before_any_data(store, options, tmp_path):
    store.objects[URL] = saved(weights(), **options)
    for call, arguments in [
        (aiotensor.load, [URL]),
        (aiotensor.open, [URL]),
        (aiotensor.verify, [URL]),
        (aiotensor.load_into, [module_of(weights()), URL]),
        (aiotensor.convert, [URL, tmp_path / "copy.aiot"]),
        (aiotensor.unpack, [URL, tmp_path]),
    ]:
        store.reads.clear()
        with pytest.raises(IntegrityError, match="not from a trusted signer"):
            await call(*arguments, trust=TRUST)
        assert store.read_nbytes < MIB / 4


async def test_every_changed_byte_is_refused(store):
    file = saved({"a": golden.weights()["int8"]}, sign=ED25519, files={"f": b"x"})
    async with aiotensor.Client() as client:
        for position in range(len(file)):
            store.objects[URL] = flipped(file, position, position % 8)
            with pytest.raises(IntegrityError):
                await aiotensor.verify(URL, trust=TRUST, client=client)


def test_forgeries_with_a_correct_trailer():
    genuine = index_of(saved(weights(100), sign=ED25519))
    file = saved(weights(100, seed=1), sign=P256)
    weak = msgspec.msgpack.encode(index_of(saved(weights(100, seed=1))))

    def signed(index, context=CONTEXT):
        message = context + f"blake3:{blake3.blake3(index).hexdigest()}".encode()
        return genuine | {"index": index, "signature": ED25519.sign(message)}

    assert load(with_index(file, **signed(index_of(file)["index"])), trust=TRUST)
    for forged in [
        genuine,
        genuine | {"index": index_of(file)["index"]},
        {"public_key": genuine["public_key"]},
        {"public_key": b"none"},
        {"signature": b""},
        signed(index_of(file)["index"], context=b""),
        signed(weak),
        signed(msgspec.msgpack.encode(genuine)),
    ]:
        for trust in (TRUST, None):
            with pytest.raises(IntegrityError if trust else (IntegrityError, FormatError)):
                load(with_index(file, **forged), trust=trust)


@pytest.mark.parametrize("is_garbage", [False, True])
def test_the_signature_covers_shards_and_bases(tmp_path, is_garbage):
    old, new = versions(2, 1000)
    sync.save(old, tmp_path / "0.aiot", max_shard_bytes=2000, sign=ED25519)
    sync.save(new, tmp_path / "1.aiot", base=tmp_path / "0.aiot", sign=ED25519)
    assert_same(sync.load(tmp_path / "1.aiot", trust=TRUST), new)
    shard = min(tmp_path.glob("*-of-*"))
    other = saved({"embed": -old["embed"]}, checksum="blake3")
    shard.write_bytes(b"garbage" * 100 if is_garbage else other)
    with pytest.raises(IntegrityError):
        sync.load(tmp_path / "0.aiot", trust=TRUST)
    with pytest.raises(IntegrityError, match=r"its base '0\.aiot' is damaged"):
        sync.load(tmp_path / "1.aiot", trust=TRUST)


def test_a_base_with_weak_checksums_cannot_change_a_signed_result(tmp_path):
    old, new = versions(2, 1000)
    [base] = save_chain(tmp_path, [old])
    sync.save(new | {"norm": old["norm"]}, tmp_path / "1.aiot", base=base, sign=ED25519)
    file = (tmp_path / "0.aiot").read_bytes()
    (tmp_path / "0.aiot").write_bytes(flipped(file, index_of(file)["tensors"][2][2]))
    with pytest.raises(IntegrityError, match="wrong blake3 checksum"):
        sync.load(tmp_path / "1.aiot", trust=TRUST)


@pytest.mark.parametrize("options", [{}, {"max_shard_bytes": 2000, "compress": True}])
def test_encryption_hides_the_signer_and_rekey_keeps_it(path, options):
    receipt = sync.save(weights(1000), path, key=KEY, sign=ED25519, **options)
    assert TRUST.public_bytes_raw() not in path.read_bytes()
    assert sync.rekey(path, key=KEY, new_key=bytes(32)).digest == receipt.digest
    assert_same(sync.load(path, key=bytes(32), trust=TRUST), weights(1000))


async def test_create_signs_and_convert_warns_if_it_does_not(path, tmp_path):
    async with aiotensor.create(path, sign=ED25519) as writer:
        await writer.write("a", weights(100)["norm"])
    with pytest.warns(aiotensor.AiotensorWarning, match="the copy is not"):
        await aiotensor.convert(path, tmp_path / "copy.aiot", trust=TRUST)


@pytest.mark.parametrize("wrong", [[], "", b"key", "model.pub", ED25519, False, [None]])
def test_a_wrong_trust_never_means_no_check(wrong):
    with pytest.raises((TypeError, ValueError), match="trust"):
        load(saved({}), trust=wrong)


def test_wrong_options(path):
    for wrong in (TRUST, public_bytes(P256), KEY, ed448.Ed448PrivateKey.generate(), False):
        with pytest.raises((TypeError, ValueError), match="sign"):
            sync.save({}, path, sign=wrong)
    with pytest.raises(ValueError, match="sign"):
        saved({}, format="safetensors", sign=ED25519)
    with pytest.raises(ValueError, match="verify=False"):
        load(saved({}, sign=ED25519), trust=TRUST, verify=False)


def test_pem_text_as_editors_leave_it():
    private, public = (pem.decode() for pem in signature.new_key_pair()[:2])
    file, other = saved({}, sign=private.encode("utf-16")), public_bytes(P256).decode()
    assert load(file, trust=public.encode("utf-16")) == {}
    one_line, each_line = public.replace("\n", " "), public.replace("\n", "\n# ")
    for revoked in (f"\ufeff# {one_line}\n", f"  #{public}", f"# {each_line}\n"):
        for trust in (revoked + other, other + revoked):
            with pytest.raises(IntegrityError, match="trusted signer"):
                load(file, trust=trust)
        with pytest.raises(ValueError, match="trust needs"):
            load(file, trust=revoked)


def test_the_error_for_a_wrong_key_helps_and_does_not_hold_it(path):
    with pytest.raises(TypeError, match="not its path"):
        load(saved({}), trust=path)
    with pytest.raises(ValueError, match="PEM text") as caught:
        saved({}, sign="\udcff" + signature.new_key_pair()[0].decode()[:-9])
    assert caught.value.__context__ is None


def test_other_formats_are_refused_before_they_open_more_files(tmp_path):
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"w": "missing.safetensors"}}))
    for url in (index, tmp_path):
        with pytest.raises(IntegrityError, match="so has no signature"):
            sync.load(url, trust=TRUST)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_storage_writer_can_go_to_another_process(path):
    private, public, _ = signature.new_key_pair()
    writer = pickle.loads(pickle.dumps(StorageWriter(path, sign=private)))
    dcp.save(weights(100), storage_writer=writer)
    state = weights(100, seed=1)
    dcp.load(state, storage_reader=StorageReader(path, trust=public))
    assert_same(state, weights(100))
    with pytest.raises(dcp.CheckpointException, match="trusted signer"):
        dcp.load(state, storage_reader=StorageReader(path, trust=TRUST))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_coordinator_signs_no_shard_with_weak_checksums(path):
    def save(checksum):
        rank = StorageWriter(path, checksum=checksum)
        rank.finish = StorageWriter(path, sign=ED25519).finish
        dcp.save(weights(100), storage_writer=rank)

    with pytest.raises(dcp.CheckpointException, match="on every rank"):
        save("xxh3")
    assert not path.exists()
    save("blake3")
    assert_same(sync.load(path, trust=TRUST), weights(100))


def test_the_command_line(tmp_path, monkeypatch, capsys):
    def run(command, code=0):
        assert main(command.split()) == code
        captured = capsys.readouterr()
        return captured.out + captured.err

    monkeypatch.chdir(tmp_path)
    save_chain(".", versions(2))
    signer = run("keygen --sign mine").split()[-1]
    run("keygen --sign other")
    assert "keygen never replaces" in run("keygen --sign mine", 9)
    assert "--trust-file cannot" in run(
        "convert 1.aiot 2.aiot --trust-file mine.pub --no-verify", 2
    )
    assert os.stat("mine").st_mode & 0o777 == 0o600
    assert "0.aiot" in run("inspect 1.aiot")
    run("convert 1.aiot signed.aiot --compress --sign-key-file mine")
    assert os.path.getsize("signed.aiot") < 3 * MIB
    assert json.loads(run("inspect signed.aiot --json"))["signer"] == signer
    assert f"{signer}; pass --trust-file" in run("verify signed.aiot")
    assert signer in run("verify signed.aiot --trust-file other.pub --trust-file mine.pub")
    assert "trusted signer" in run("verify signed.aiot --trust-file other.pub", 7)
    assert "--trust-file needs" in run("verify signed.aiot --trust-file mine", 2)
