"""Ctrl-C at every step of every shape of blocking call.

Afterwards the old or the new checkpoint loads whole, a call that returned has published, and no
thread, descriptor or temporary file is left.
"""

import asyncio
import contextvars
import gc
import itertools
import signal
import threading
from contextlib import asynccontextmanager, suppress

import pytest
import torch

import aiotensor
from aiotensor import sync
from aiotensor.drivers.file.driver import FileDriver
from tests.support.interrupts import Interrupt, resources, wait_until

OLD = {"a": torch.zeros(4), "b": torch.zeros(4)}
NEW = {"a": torch.ones(4), "b": torch.ones(4)}


def version(state):
    assert list(state) == ["a", "b"]
    [value] = set(torch.cat([state["a"], state["b"]]).tolist())
    return "new" if value else "old"


# Each scenario saves NEW, or reads OLD and says so by returning it.


def save(url, client=None):
    sync.save(NEW, url, client=client, durable=False)


def load(url, client=None):
    return sync.load(url, client=client)


def create(url, client=None):
    with sync.create(url, client=client, durable=False) as writer:
        writer.write("a", NEW["a"])
        writer.write("b", NEW["b"])


def stream(url, client=None):
    with sync.open(url, client=client) as checkpoint:
        return {"a": checkpoint.get("a"), **dict(checkpoint.stream(select="b"))}


def open_without_a_block(url, client=None):
    checkpoint = sync.open(url, client=client)
    try:
        return {"a": checkpoint["a"], "b": OLD["b"]}
    finally:
        checkpoint.close()


def start_save(url, client=None):
    pending = sync.start_save(NEW, url, client=client, durable=False)
    try:
        pending.wait()
    except KeyboardInterrupt:
        pending.wait()  # the save has gone on


def with_a_new_client(url, client=None):
    with sync.Client() as client:
        save(url, client)


SCENARIOS = [save, load, create, stream, open_without_a_block, start_save, with_a_new_client]


class Trial:
    """A file that holds OLD, and the checks that follow an interrupted scenario."""

    def __init__(self, path):
        self.path = path
        sync.save(OLD, path)
        self._old = path.read_bytes()
        gc.collect()
        self._resources = resources()
        self._variables = dict(contextvars.copy_context())

    def is_clean(self):
        return resources() == self._resources

    def check(self, results, place):
        assert self.is_clean(), place
        assert dict(contextvars.copy_context()) == self._variables, place
        assert list(self.path.parent.iterdir()) == [self.path], place
        is_old = self.path.read_bytes() == self._old
        if not is_old:
            assert version(sync.load(self.path)) == "new", place
            self.path.write_bytes(self._old)
        for result in results:
            assert not is_old if result is None else version(result) == "old", place


def each_interrupt():
    for number in itertools.count():
        interrupt = Interrupt(number)
        yield interrupt
        if not interrupt.place:
            assert number > 5
            return


def skips_clean_up(place):
    """No code can guard its own first step. Dropping the object then cleans up, without waiting."""
    return place and place[1].rpartition(".")[2] in ("__exit__", "close", "cancel")


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_at_each_step_of_the_caller(path, scenario):
    trial = Trial(path)
    for interrupt in each_interrupt():
        results = []
        interrupt.run(lambda results=results: results.append(scenario(path)))
        if skips_clean_up(interrupt.place):
            wait_until(trial.is_clean)
        trial.check(results, interrupt.place)


@pytest.mark.parametrize("scenario", [save, create, start_save])
def test_a_client_survives_each_step(path, scenario):
    trial = Trial(path)
    for interrupt in each_interrupt():
        results = []
        with sync.Client() as client:
            interrupt.run(lambda results=results: results.append(scenario(path, client)))
            version(sync.load(path, client=client))
        if skips_clean_up(interrupt.place):
            wait_until(trial.is_clean)
        trial.check(results, interrupt.place)


def test_a_writer_never_publishes_without_an_interrupted_tensor(path):
    trial = Trial(path)
    for interrupt in each_interrupt():
        results = []
        with suppress(ValueError):
            with sync.create(path, durable=False) as writer:
                writer.write("a", NEW["a"])
                interrupt.run(lambda writer=writer: writer.write("b", NEW["b"]))
                event, function, _ = interrupt.place or ("", "", 0)
                if event == "call" and function.endswith(("<lambda>", "Writer.write")):
                    writer.write("b", NEW["b"])  # the call had not begun
            results.append(None)
        trial.check(results, interrupt.place)


def test_a_stream_never_skips_a_tensor(path):
    sync.save(OLD, path)
    with sync.open(path) as checkpoint:
        for interrupt in each_interrupt():
            tensors, seen = checkpoint.stream(), []
            interrupt.run(lambda t=tensors, seen=seen: seen.extend(itertools.islice(t, 1)))
            try:
                seen += tensors
            except ValueError as error:
                assert "closed by an error or a cancellation" in str(error)
            else:
                assert version(dict(seen)) == "old", interrupt.place


def test_cancelling_a_pending_save_at_each_step(path):
    trial = Trial(path)
    for interrupt in each_interrupt():
        pending = sync.start_save(NEW, path, durable=False)
        interrupt.run(pending.cancel)
        pending.cancel()
        assert pending.done()
        results = []
        with suppress(ValueError):
            pending.wait()
            results.append(None)
        trial.check(results, interrupt.place)


class SignallingDriver(FileDriver):
    """Sends a real SIGINT at one of its steps, and goes on only once the caller has it."""

    steps_left = 0
    is_caught = threading.Event()

    async def step(self):
        SignallingDriver.steps_left -= 1
        if SignallingDriver.steps_left == -1:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            while not self.is_caught.is_set():
                await asyncio.sleep(0.001)

    @asynccontextmanager
    async def open(self, url):
        await self.step()
        async with super().open(url.removeprefix("signal://")) as source:
            await self.step()
            yield source
            await self.step()

    async def write(self, url, chunks, **options):
        async def stepping():
            async for chunk in chunks:
                await self.step()
                yield chunk
            await self.step()

        await self.step()
        await super().write(url.removeprefix("signal://"), stepping(), **options)
        await self.step()

    async def aclose(self):
        try:
            await self.step()
        finally:
            if hasattr(super(), "aclose"):
                await super().aclose()


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_real_signal_at_each_step_of_the_store(path, scenario):
    def handler(*_):
        SignallingDriver.is_caught.set()
        raise KeyboardInterrupt

    aiotensor.register_driver("signal", SignallingDriver)
    trial = Trial(path)
    previous = signal.signal(signal.SIGINT, handler)
    try:
        for number in itertools.count():
            SignallingDriver.steps_left, results = number, []
            SignallingDriver.is_caught.clear()
            with suppress(KeyboardInterrupt):
                results.append(scenario(f"signal://{path}"))
            trial.check(results, number)
            if SignallingDriver.steps_left >= 0:
                assert number >= 4 and results
                break
    finally:
        signal.signal(signal.SIGINT, previous)


def test_the_clean_up_goes_on_after_a_second_ctrl_c(store):
    may_end = threading.Event()

    async def interrupt_twice(number):
        try:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            await asyncio.Event().wait()
        finally:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            while not may_end.is_set():
                await asyncio.sleep(0.001)

    store.before_chunk = interrupt_twice
    before = resources()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            save("test://model")
    finally:
        signal.signal(signal.SIGINT, previous)
        may_end.set()
    wait_until(lambda: resources() == before)
    assert not store.objects
