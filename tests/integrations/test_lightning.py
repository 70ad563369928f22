"""The Lightning plugin: its queue, real trainers, the values that it restores, and killed runs."""

import argparse
import asyncio
import collections
import enum
import gc
import importlib
import multiprocessing
import os
import pickle
import sys
import threading
from pathlib import Path

import numpy
import pytest
import torch
from lightning import LightningDataModule
from lightning.fabric.utilities.data import AttributeDict
from lightning.pytorch.callbacks import ModelCheckpoint
from omegaconf import DictConfig, OmegaConf
from torch.testing import assert_close

import aiotensor
from aiotensor.integrations.lightning import CheckpointIO, load_from_checkpoint
from harness import stores
from tests.integrations.lightning_models import (
    Activation,
    Configured,
    QuickSpawn,
    ReadsOnEveryRank,
    Split,
    Tiny,
    Tokenizer,
    create_trainer,
)

KEY = bytes(range(32))

pytestmark = [
    pytest.mark.filterwarnings("ignore:Checkpoint directory .* is not empty"),
    pytest.mark.filterwarnings("ignore:.*LeafSpec.* is deprecated"),
]
forks = pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA does not survive a fork")


class Gate:
    """A key provider that holds each save until the test lets it pass, or makes it fail."""

    def __init__(self, passes=0, failing=()):
        self.started = 0
        self.failing = failing
        self._passes = threading.Semaphore(passes)

    def open(self, passes=1000):
        self._passes.release(passes)

    async def wrap(self, key):
        number, self.started = self.started, self.started + 1
        while not self._passes.acquire(blocking=False):
            await asyncio.sleep(0.001)
        if number in self.failing:
            raise aiotensor.TransportError(f"save {number} broke")
        return key

    async def unwrap(self, wrapped):
        return wrapped


class LateIO(CheckpointIO):
    """A plugin whose background saves cannot end before something waits for them."""

    def __init__(self, monkeypatch):
        gate = Gate()
        super().__init__(key=gate)
        self.left_unfinished = []
        queue = self._queue

        def opening(method):
            def call(*args):
                gate.open()
                try:
                    return method(*args)
                finally:
                    gate._passes = threading.Semaphore(0)

            return call

        def wait_for_room():
            if sum(job.holds_snapshot and not job.ended.is_set() for job in queue._jobs) > 1:
                queue.drain()

        save = queue._save
        monkeypatch.setattr(queue, "drain", opening(queue.drain))
        monkeypatch.setattr(queue, "wait_for_room", wait_for_room)
        monkeypatch.setattr(queue, "save_now", lambda work: (queue.wait(), opening(save)(work)))

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        super().save_checkpoint(checkpoint, path, storage_options)
        if not self._queue.is_idle:
            self.left_unfinished.append(Path(path).name)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def gate():
    gate = Gate()
    yield gate
    gate.open()  # a test that fails must not leave a save waiting


def names(folder="."):
    return sorted(os.listdir(folder))


def fit(plugin, *callbacks, model=None, epochs=1, ckpt_path=None):
    trainer = create_trainer(plugin, *callbacks, epochs=epochs)
    trainer.fit(model or Tiny(), ckpt_path=ckpt_path)
    return trainer


# The queue


def test_saves_are_snapshots_and_commit_in_order(gate):
    plugin = CheckpointIO(key=gate, background=True)
    weight, array, steps = torch.zeros(3), numpy.zeros(2), []
    state = {"weight": weight, "tied": weight.detach(), "array": array, "steps": steps}
    for path in ("a.ckpt", "b.ckpt"):
        plugin.save_checkpoint(state, path)
        weight += 1
        array += 1
        steps.append(1)
    assert gate.started <= 1
    gate.open()
    for number, path in enumerate(("a.ckpt", "b.ckpt")):
        loaded = plugin.load_checkpoint(path)
        assert loaded["weight"].tolist() == [number] * 3
        assert loaded["array"].tolist() == [number] * 2
        assert loaded["steps"] == [1] * number
        assert loaded["tied"] is loaded["weight"]


def test_a_third_save_waits_for_the_first(gate):
    plugin = CheckpointIO(key=gate, background=True)
    plugin.save_checkpoint({"step": 0}, "a.ckpt")
    plugin.save_checkpoint({"step": 1}, "last.ckpt")
    opener = threading.Timer(0.05, gate.open, [1])
    opener.start()
    plugin.save_checkpoint({"step": 2}, "last.ckpt")
    assert [name for name in names() if name.endswith(".ckpt")] == ["a.ckpt"]
    opener.join()
    gate.open()
    assert CheckpointIO(key=gate).load_checkpoint("last.ckpt") == {"step": 2}


def test_a_removal_follows_the_save_without_holding_up_the_caller(gate):
    aiotensor.sync.save({}, "old.ckpt", format="aiot", key=Gate(passes=1))
    plugin = CheckpointIO(key=gate, background=True)
    plugin.save_checkpoint({}, "new.ckpt")
    plugin.remove_checkpoint("old.ckpt")
    plugin.remove_checkpoint("missing.ckpt")
    assert "old.ckpt" in names() and "new.ckpt" not in names()
    gate.open()
    plugin.teardown()
    assert names() == ["new.ckpt"]


@pytest.mark.parametrize(
    "next_call",
    [
        lambda plugin: plugin.save_checkpoint({}, "next.ckpt"),
        lambda plugin: plugin.load_checkpoint("old.ckpt"),
        lambda plugin: plugin.remove_checkpoint("old.ckpt"),
        CheckpointIO.teardown,
        pickle.dumps,
    ],
)
def test_a_failed_save_keeps_the_old_file_and_is_raised_once(gate, next_call):
    aiotensor.sync.save({}, "old.ckpt", format="aiot", key=Gate(passes=1))
    gate.failing = [0]
    plugin = CheckpointIO(key=gate, background=True)
    plugin.save_checkpoint({}, "new.ckpt")
    plugin.remove_checkpoint("old.ckpt")
    gate.open()
    plugin._queue.drain()
    with pytest.raises(aiotensor.TransportError, match="save 0 broke"):
        next_call(plugin)
    plugin.remove_checkpoint("old.ckpt")
    assert names() == ["old.ckpt"]

    plugin.save_checkpoint({}, "new.ckpt")
    plugin.remove_checkpoint("old.ckpt")
    plugin.wait()
    assert names() == ["new.ckpt"]


def test_a_failure_that_nobody_asks_for_warns():
    plugin = CheckpointIO(key=Gate(passes=1, failing=[0]), background=True)
    with pytest.warns(aiotensor.AiotensorWarning, match="save 0 broke"):
        plugin.save_checkpoint({}, "new.ckpt")
        plugin._queue.drain()
        del plugin
        gc.collect()


def test_wrong_arguments_are_refused_at_once():
    with pytest.raises(ValueError, match="32 bytes"):
        CheckpointIO(key=b"short")
    with pytest.raises(TypeError, match="background"):
        CheckpointIO(background="yes")
    with pytest.raises(TypeError, match="map_location"):
        load_from_checkpoint(Tiny, "a.ckpt", map_location=lambda storage, _: storage)
    with pytest.raises(TypeError, match="subclass"):
        load_from_checkpoint(Tiny(), "a.ckpt")


def test_a_missing_lightning_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "lightning", None)
    monkeypatch.delitem(sys.modules, "aiotensor.integrations.lightning")
    with pytest.raises(ModuleNotFoundError, match=r"aiotensor\[lightning\]"):
        importlib.import_module("aiotensor.integrations.lightning")


# ModelCheckpoint


@pytest.mark.parametrize(
    ("settings", "runs_in_background"),
    [
        ([{"save_last": True}], True),
        ([{"monitor": "score", "save_top_k": 2, "save_last": True}], True),
        ([{"save_top_k": -1}], True),
        ([{"save_last": "link"}], False),
        ([{"monitor": "score", "save_top_k": 3, "filename": "best"}], False),
        ([{"monitor": "score"}, {"every_n_epochs": 2}], False),
        ([{"save_weights_only": True}], False),
    ],
)
def test_slow_saves_leave_the_files_that_lightning_would(monkeypatch, settings, runs_in_background):
    plugin = LateIO(monkeypatch)
    fit(None, *(ModelCheckpoint("stock", **each) for each in settings), epochs=4)
    fit(plugin, *(ModelCheckpoint("ours", **each) for each in settings), epochs=4)
    assert names("ours") == names("stock")
    for name in names("stock"):
        assert os.path.islink(f"ours/{name}") == os.path.islink(f"stock/{name}")
        stock = torch.load(f"stock/{name}")
        assert plugin.load_checkpoint(f"ours/{name}")["epoch"] == stock["epoch"]
    assert bool(plugin.left_unfinished) == runs_in_background


def test_a_failed_save_ends_fit_and_keeps_the_checkpoint_before_it():
    with pytest.raises(aiotensor.TransportError, match="save 1 broke"):
        fit(CheckpointIO(key=Gate(passes=9, failing=[1])), ModelCheckpoint("run"), epochs=2)
    assert names("run") == ["epoch=0-step=1.ckpt"]


def test_a_save_outside_fit_ends_before_it_returns():
    trainer = fit(CheckpointIO(key=Gate(passes=9, failing=[3])), ModelCheckpoint("run"))
    for path in ("run/a.ckpt", "run/b.ckpt"):
        trainer.save_checkpoint(path)
        assert os.path.exists(path)
    with pytest.raises(aiotensor.TransportError, match="save 3 broke"):
        trainer.save_checkpoint("run/c.ckpt")


def test_an_own_save_to_the_callbacks_file_ends_before_it_returns(monkeypatch):
    plugin, callback = LateIO(monkeypatch), ModelCheckpoint("run", save_last=True)
    trainer = fit(plugin, callback)
    plugin.left_unfinished.clear()
    for _ in range(2):
        trainer.save_checkpoint(callback.last_model_path)
    plugin.wait()
    assert plugin.left_unfinished == []


@pytest.mark.parametrize("save_last", [True, "link"])
def test_last_and_best_are_found(save_last):
    def callback():
        top_k = {"monitor": "score", "save_top_k": 2}
        return ModelCheckpoint("run", save_last=save_last, **top_k)

    torch.manual_seed(0)
    steady = fit(None, epochs=4).lightning_module
    torch.manual_seed(0)
    best = fit(CheckpointIO(key=KEY), callback(), epochs=2).lightning_module
    trainer = fit(CheckpointIO(key=KEY), callback(), epochs=4, ckpt_path="last")
    assert torch.equal(trainer.lightning_module.layer.weight, steady.layer.weight)
    assert trainer.test(ckpt_path="best", verbose=False) == [{"bias": best.layer.bias[0].item()}]


@forks
def test_ddp_spawn(tmp_path, monkeypatch):
    for variable, value in {"GLOO_SOCKET_IFNAME": "lo", "MASTER_PORT": "1"}.items():
        monkeypatch.setenv(variable, value)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    callback = ModelCheckpoint("run", save_last=True)
    trainer = create_trainer(
        CheckpointIO(key=KEY),
        callback,
        ReadsOnEveryRank(tmp_path / "end.ckpt", KEY),
        epochs=3,
        devices=2,
        strategy=QuickSpawn(tmp_path / "store"),
    )
    model = Tiny(activation=Activation.GELU)
    trainer.fit(model)
    assert names("run") == ["epoch=2-step=3.ckpt", "last.ckpt"]
    assert {"end.read-by-0", "end.read-by-1"} <= set(names())
    loaded = load_from_checkpoint(Tiny, callback.best_model_path, key=KEY)
    assert torch.equal(loaded.layer.weight, model.layer.weight)


# Stores


def test_a_folder_on_s3(minio, name, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", minio.url)
    monkeypatch.setattr("s3fs.S3FileSystem._cache", {})  # an instance remembers its endpoint
    folder = f"s3://{stores.BUCKET}/{name}"

    def callback():
        return ModelCheckpoint(folder, "best", monitor="score", save_top_k=2, save_last=True)

    aiotensor.sync.save({}, f"{folder}/other.aiot")  # so that s3fs has a listing to remember
    fit(CheckpointIO(key=KEY), callback(), epochs=2)
    trainer = fit(CheckpointIO(key=KEY), callback(), epochs=3, ckpt_path=f"{folder}/last.ckpt")
    assert trainer.test(ckpt_path="best", verbose=False)
    epochs = {
        url.rpartition("/")[2]: aiotensor.sync.load(url, key=KEY)["epoch"]
        for url in aiotensor.sync.list_checkpoints(folder)
        if "other" not in url
    }
    assert epochs == {"best.ckpt": 2, "best-v1.ckpt": 1, "last.ckpt": 2}

    # Lightning drops the scheme from what it lists, and so finds nothing.
    with pytest.warns(UserWarning, match="no last checkpoint available"):
        create_trainer(CheckpointIO(key=KEY), callback(), epochs=0).fit(Tiny(), ckpt_path="last")


def test_redis_takes_direct_saves_but_no_model_checkpoint(redis_server, name):
    url = f"{redis_server.url}/{name}/last.ckpt"
    with pytest.raises(ValueError, match="Protocol not known"):
        ModelCheckpoint(f"{redis_server.url}/{name}")
    plugin = CheckpointIO(key=KEY)
    first = fit(plugin, epochs=2)
    first.save_checkpoint(url)
    resumed = fit(plugin, epochs=2, ckpt_path=url).lightning_module
    for model in (resumed, load_from_checkpoint(Tiny, url, key=KEY)):
        assert torch.equal(model.layer.weight, first.lightning_module.layer.weight)
    plugin.remove_checkpoint(url)
    assert not aiotensor.sync.exists(url)


def test_the_store_options_do_not_reach_local_files(store):
    plugin = CheckpointIO(storage_options={"region": "a", "tier": "b"})
    plugin.save_checkpoint({}, "test://run/a.ckpt", storage_options={"tier": "c"})
    assert store.options[0] == {"region": "a", "tier": "c"}
    plugin.save_checkpoint({"step": 1}, "a.ckpt")
    assert plugin.load_checkpoint("a.ckpt") == {"step": 1}


# Lightning's own files


def test_a_key_accepts_only_the_unencrypted_files_that_are_named():
    def callback():
        return ModelCheckpoint("run", save_last=True)

    torch.manual_seed(0)
    steady = fit(None, epochs=4).lightning_module
    torch.manual_seed(0)
    fit(None, callback(), epochs=2)
    for plugin in (CheckpointIO(key=KEY), CheckpointIO(key=KEY, unencrypted="other.ckpt")):
        with pytest.raises(aiotensor.WrongKeyError, match="unencrypted=path"):
            plugin.load_checkpoint("run/last.ckpt")
    with pytest.raises(aiotensor.WrongKeyError):
        load_from_checkpoint(Tiny, "run/last.ckpt", key=KEY)

    plugin = CheckpointIO(key=KEY, unencrypted="run/last.ckpt")
    with pytest.warns(aiotensor.AiotensorWarning, match="is not encrypted"):
        resumed = fit(plugin, callback(), epochs=4, ckpt_path="last").lightning_module
    assert torch.equal(resumed.layer.weight, steady.layer.weight)
    assert names("run") == ["epoch=3-step=4.ckpt", "last.ckpt"]
    assert plugin.load_checkpoint("run/last.ckpt")["epoch"] == 3
    with pytest.raises(aiotensor.WrongKeyError, match="no key that was given"):
        CheckpointIO(key=bytes(32), unencrypted="run/last.ckpt").load_checkpoint("run/last.ckpt")


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


@pytest.mark.parametrize(
    "state",
    [
        [MakesFolder()],
        {Tokenizer(): 1},
        {Tokenizer()},
        collections.Counter([Tokenizer()]),
        argparse.Namespace(inner=Tokenizer()),
        numpy.array([Tokenizer()]),
        {"__aiotensor_type__": "enum", "class": "os.mkdir", "value": "made"},
    ],
)
def test_pickled_objects_are_neither_run_nor_handed_on(state):
    torch.save({"callbacks": state}, "stock.ckpt")
    with pytest.raises(aiotensor.FormatError, match=r"'callbacks' holds .* If you trust the file"):
        CheckpointIO().load_checkpoint("stock.ckpt", weights_only=False)
    assert names() == ["stock.ckpt"]


def test_a_pickled_hyperparameter_must_be_passed_again():
    fit(None, model=Tiny(tokenizer=Tokenizer(), width=3)).save_checkpoint("stock.ckpt")
    with pytest.warns(aiotensor.AiotensorWarning, match="'tokenizer' .* left out"):
        assert fit(CheckpointIO(), epochs=2, ckpt_path="stock.ckpt").global_step == 2
    with pytest.raises(aiotensor.FormatError, match=r"'tokenizer' .* as keyword arguments"):
        load_from_checkpoint(Tiny, "stock.ckpt")
    model = load_from_checkpoint(Tiny, "stock.ckpt", tokenizer="new")
    assert model.settings == {"tokenizer": "new", "width": 3}


# Hyperparameters


@pytest.mark.parametrize("plugin", [None, CheckpointIO], ids=["stock", "ours"])
def test_hyperparameters_come_back_as_themselves(plugin):
    settings = {
        "data": Path("data"),
        "args": argparse.Namespace(activation=Activation.GELU),
        "dtype": torch.bfloat16,
        "splits": [Split.TRAIN],
        "split": Split.TRAIN,
        "nested": AttributeDict(depth=2),
        "config": OmegaConf.create({"a": 1, "b": {"c": [2, "${a}"]}, "later": "???"}),
    }
    fit(plugin and plugin(), model=Tiny(**settings)).save_checkpoint("a.ckpt")
    loaded = load_from_checkpoint(Tiny, "a.ckpt").settings
    assert OmegaConf.is_missing(loaded["config"], "later")
    assert loaded.pop("config").b.c[1] == 1
    del settings["config"]
    assert loaded == settings
    assert loaded["split"] is Split.TRAIN
    assert type(loaded["nested"]) is (AttributeDict if plugin else dict)


def test_a_part_of_a_config_keeps_the_values_from_its_parent():
    config = OmegaConf.create({"width": 3, "model": {"size": "${width}"}}).model
    fit(CheckpointIO(), model=Configured(config)).save_checkpoint("ours.ckpt")
    loaded = load_from_checkpoint(Configured, "ours.ckpt").config
    assert isinstance(loaded, DictConfig) and loaded.size == 3

    fit(None, model=Configured(config)).save_checkpoint("stock.ckpt")
    with pytest.raises(aiotensor.FormatError, match=r"parent config.* in hparams_file"):
        load_from_checkpoint(Configured, "stock.ckpt")
    Path("hparams.yaml").write_text("size: 4")
    assert (
        load_from_checkpoint(Configured, "stock.ckpt", hparams_file="hparams.yaml").config.size == 4
    )


def test_an_object_that_cannot_be_saved_names_the_way_out():
    with pytest.raises(TypeError, match=r"hyper_parameters\.tokenizer.*ignore=\["):
        fit(CheckpointIO(), ModelCheckpoint("run"), model=Tiny(tokenizer=Tokenizer()))
    with pytest.raises(TypeError, match="outside any function"):
        CheckpointIO().save_checkpoint({"mode": enum.Enum("Local", "A").A}, "a.ckpt")


class Data(LightningDataModule):
    def __init__(self, batch_size=1):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return torch.ones(1, self.hparams.batch_size, 2)


def test_load_from_checkpoint_takes_lightnings_arguments():
    trainer = create_trainer(CheckpointIO(key=KEY))
    trainer.fit(Tiny(width=3), datamodule=Data(batch_size=5))
    trainer.lightning_module.extra = torch.nn.Linear(1, 1)
    trainer.save_checkpoint("a.ckpt")
    assert load_from_checkpoint(Data, "a.ckpt", key=KEY).hparams.batch_size == 5
    with pytest.raises(RuntimeError, match="Unexpected key"):
        load_from_checkpoint(Tiny, "a.ckpt", key=KEY)
    with pytest.warns(UserWarning, match="not in the model state dict"):
        model = load_from_checkpoint(Tiny, "a.ckpt", key=KEY, strict=False, width=4)
    assert model.settings == {"width": 4}
    assert torch.equal(model.layer.weight, trainer.lightning_module.layer.weight)


def test_a_path_can_start_at_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    fit(CheckpointIO(), model=Tiny(width=3)).save_checkpoint("~/a.ckpt")
    assert load_from_checkpoint(Tiny, "~/a.ckpt").settings == {"width": 3}


# Whole processes


@forks
def test_a_killed_run_ends_bit_identical(tmp_path):
    from tests.integrations import lightning_run  # imports transformers

    lightning_run.run(tmp_path / "steady", plugin=None)
    starts = lightning_run.train_with_kills(tmp_path / "killed")
    assert starts == sorted(starts) and len(set(starts)) > 2
    assert_close(torch.load("killed/final.pt"), torch.load("steady/final.pt"), rtol=0, atol=0)
    assert [name for name in names("killed/checkpoints") if name.startswith(".")] == []


@forks
@pytest.mark.skipif(sys.version_info[:2] == (3, 12), reason="3.12 starts no threads at exit")
def test_a_process_finishes_its_saves_before_it_exits():
    class OpensAtExit(Gate):
        async def wrap(self, key):
            while threading.main_thread().is_alive():
                await asyncio.sleep(0.001)
            return key

    def save_twice():
        plugin = CheckpointIO(key=OpensAtExit(), background=True)
        for step in (1, 2):
            plugin.save_checkpoint({"step": step}, "last.ckpt")

    child = multiprocessing.get_context("fork").Process(target=save_twice)
    child.start()
    child.join()
    assert aiotensor.sync.load("last.ckpt", key=Gate()) == {"step": 2}
