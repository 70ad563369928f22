"""Stores that inject one `Fault` at a chosen step: a request, a system call or a driver call."""

import asyncio
import errno
import fcntl
import json
import os
import re
import socket
import threading
from contextlib import asynccontextmanager, suppress
from enum import Enum
from functools import partial

import aiofiles.os
import fsspec

import aiotensor
from aiotensor.core import fileio
from aiotensor.drivers import liveness, memory
from aiotensor.drivers.base import check_conditions
from aiotensor.drivers.file import driver as file_driver
from aiotensor.drivers.file import replace
from harness.stores import BUCKET


class Fault(Enum):
    CANCEL = "the call is cancelled, and the step is still applied"
    ERROR = "the step fails, and is not applied"
    OUTAGE = "the step and all later ones fail, which is also what a killed writer leaves"
    LOST_REPLY = "the step is applied but seems to fail, and may be retried"
    LATE = "the step seems to fail, and is applied after the call has ended"
    OVERTAKEN = "the step seems to fail, and is applied after the next pruning save"


class FaultyStore:
    """Counts the steps of a call. `folder` is the URL to save into, with `options`."""

    faults = (Fault.CANCEL, Fault.ERROR, Fault.OUTAGE, Fault.LOST_REPLY)
    folder: str
    is_fast = False

    def __init__(self):
        self.options = {}
        self.has_fired = False
        self._fault, self._held, self._lock = None, [], threading.Lock()

    async def run(self, call, fault, position):
        """Run `call` with the fault at a step, and return its task once that has ended."""
        self._loop, self._task = asyncio.get_running_loop(), asyncio.ensure_future(call)
        self._fault, self._steps_left, self.has_fired = fault, position, False
        await asyncio.wait([self._task])
        self._fault = None
        return self._task

    def apply_held(self):
        """Apply the steps that were held back, and return whether there were any."""
        held, self._held = self._held, []
        for apply in held:
            apply()
        return bool(held)

    def expire_leases(self, monkeypatch):
        """Act as if enough time had passed for what the store may keep for a lease."""

    def _next_fault(self):
        with self._lock:
            if not self._fault:
                return None
            self._steps_left -= 1
            if self._steps_left == -1 or (self._steps_left < 0 and self._fault is Fault.OUTAGE):
                self.has_fired = True
                return self._fault
            return None

    def step(self, call, *args, **options):
        """Make a blocking call as one step."""
        fault = self._next_fault()
        if fault is Fault.CANCEL:
            self._cancel()
        if fault in (None, Fault.CANCEL):
            return call(*args, **options)
        if fault is Fault.LOST_REPLY or call is os.close:  # a failed close frees the descriptor
            with suppress(OSError):
                result = call(*args, **options)
                if call is os.open:
                    os.close(result)
                elif hasattr(result, "close"):
                    result.close()
        raise OSError(errno.EIO, "Input/output error")

    def _cancel(self):
        if threading.current_thread() is threading.main_thread():
            self._task.cancel()
            return
        cancelled = threading.Event()
        self._loop.call_soon_threadsafe(lambda: (self._task.cancel(), cancelled.set()))
        cancelled.wait()


class _Stepping:
    """Stands in for a module or an object, and makes a step of each call to the named members."""

    def __init__(self, target, store, names):
        self._target, self._store, self._names = target, store, names.split()

    def __getattr__(self, name):
        member = getattr(self._target, name)
        return partial(self._store.step, member) if name in self._names else member


class Files(FaultyStore):
    def __init__(self, folder, monkeypatch):
        super().__init__()
        self.folder, self.options = str(folder), {"concurrency": 1}
        calls = "open close stat fstat fchmod pwritev preadv fsync rename replace link unlink"
        for module in (fileio, file_driver, replace):
            monkeypatch.setattr(module, "os", _Stepping(os, self, f"{calls} remove listdir"))
        monkeypatch.setattr(aiofiles.os, "remove", aiofiles.os.wrap(file_driver.os.remove))
        monkeypatch.setattr(replace, "fcntl", _Stepping(fcntl, self, "flock"))

    def names(self):
        return set(os.listdir(self.folder))


class Fsspec(FaultyStore):
    def __init__(self, folder, monkeypatch):
        super().__init__()
        self.folder, self._path = f"local://{folder}", folder
        url_to_fs = fsspec.core.url_to_fs

        def stepping_url_to_fs(url):
            local, path = url_to_fs(url)
            files = _Stepping(local, self, "info cat_file ls mv rm_file")
            files.open = lambda *args: _Stepping(self.step(local.open, *args), self, "write close")
            return files, path

        monkeypatch.setattr(fsspec.core, "url_to_fs", stepping_url_to_fs)

    def names(self):
        return set(os.listdir(self._path))

    def expire_leases(self, monkeypatch):
        monkeypatch.setattr(liveness, "LEASE_SECONDS", -1)


class FileObject(FaultyStore):
    def wrap(self, file):
        return _Stepping(file, self, "write flush")


class Memory(FaultyStore):
    """The built-in driver has no requests, so its steps are its accesses to the objects."""

    folder, is_fast = "memory://faulty", True
    faults = (Fault.CANCEL, Fault.ERROR, Fault.OUTAGE)

    def __init__(self, monkeypatch):
        super().__init__()
        store = self

        class Objects(dict):
            def get(self, url):
                return store.step(super().get, url)

            def pop(self, url, default):
                return store.step(super().pop, url, default)

            def __setitem__(self, url, source):
                store.step(super().__setitem__, url, source)

        monkeypatch.setattr(memory, "objects", Objects())

    def names(self):
        return {url.rpartition("/")[2] for url in memory.objects}


class ThirdParty(FaultyStore):
    """A driver that uses only the public contract, for a store that may apply requests late."""

    folder, faults, is_fast = "third://party", tuple(Fault), True
    concurrency = 1

    def __init__(self):
        super().__init__()
        self._objects = {}
        aiotensor.register_driver("third", lambda **_: self)

    async def _request(self, apply):
        await asyncio.sleep(0)
        fault = self._next_fault()
        if fault is None:
            return apply()
        if fault not in _NOT_APPLIED:
            self._held.append(partial(_ignoring_refusal, apply))
        if fault is Fault.LOST_REPLY:
            self.apply_held()
        if fault is Fault.CANCEL:
            self._cancel()
            await asyncio.Event().wait()
        raise aiotensor.TransportError("the connection was lost", retryable=True)

    @asynccontextmanager
    async def open(self, url):
        if (source := await self._request(partial(self._objects.get, url))) is None:
            raise aiotensor.NotFoundError("not found")
        yield source

    async def write(self, url, chunks, *, size, overwrite, if_version, durable):
        source = memory.MemorySource(b"".join([bytes(chunk) async for chunk in chunks]))

        def put():
            found = self._objects.get(url)
            check_conditions(found and found.version, overwrite, if_version)
            self._objects[url] = source

        await self._request(put)

    async def delete(self, url):
        if await self._request(partial(self._objects.pop, url, None)) is None:
            raise aiotensor.NotFoundError("not found")

    async def list_folder(self, url):
        return {name: url + name for name in await self._request(self.names)}

    def names(self):
        return {url.rpartition("/")[2] for url in self._objects}

    def expire_leases(self, monkeypatch):
        monkeypatch.setattr(liveness, "LEASE_SECONDS", -1)


_NOT_APPLIED = (Fault.ERROR, Fault.OUTAGE)


def _ignoring_refusal(apply):
    with suppress(aiotensor.AlreadyExistsError, aiotensor.SourceChangedError):
        apply()


class _BehindProxy(FaultyStore):
    """A real server. The proxy splits what it receives into requests, each of which is a step."""

    faults = tuple(Fault)

    def __init__(self, server, proxy):
        super().__init__()
        self._server, self._client = server, server.client
        proxy.on_request = self._on_request

    def _on_request(self, link, data):
        if not hasattr(link, "received"):
            link.received, link.is_broken = bytearray(), False
            for end in (link.client, link.server):  # a pipeline is passed on in small pieces
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        received = link.received
        received += data
        while nbytes := self._request_nbytes(received):
            request = bytes(received[:nbytes])
            del received[:nbytes]
            if not link.is_broken:
                self._forward(link, request)
        return b""

    def _forward(self, link, request):
        fault = self._next_fault()
        if fault is None:
            link.server.sendall(request)
            return
        link.is_broken = True
        if fault is Fault.LOST_REPLY:
            self._send(request)
        elif fault not in _NOT_APPLIED:
            self._held.append(partial(self._send, request))
        if fault is Fault.CANCEL:
            self._cancel()
        elif fault is Fault.ERROR:
            self._refuse(link)
        else:
            link.cut()

    def _send(self, request):
        """Send a request on a connection of its own, and wait until the server has answered."""
        with socket.create_connection(("127.0.0.1", self._server.port)) as connection:
            connection.sendall(request)
            assert connection.recv(1 << 16)


class S3(_BehindProxy):
    def __init__(self, server, proxy, name):
        super().__init__(server, proxy)
        self.folder, self._prefix = f"s3://{BUCKET}/{name}", f"{name}/"
        self.options = {"endpoint_url": f"http://{proxy.address}", "concurrency": 1}
        self.options["part_nbytes"] = 5 << 20

    def _request_nbytes(self, received):
        if (end := received.find(b"\r\n\r\n")) < 0:
            return 0
        length = re.search(rb"(?i)\ncontent-length: (\d+)", received[:end])
        nbytes = end + 4 + (int(length[1]) if length else 0)
        return nbytes if nbytes <= len(received) else 0

    def _refuse(self, link):
        link.answer(507, "InsufficientStorage")

    def names(self):
        page = self._client.list_objects_v2(Bucket=BUCKET, Prefix=self._prefix)
        return {listed["Key"].removeprefix(self._prefix) for listed in page.get("Contents", [])}


class Redis(_BehindProxy):
    """One server, or a cluster of one node that announces the proxy as its address."""

    def __init__(self, server, proxy):
        super().__init__(server, proxy)
        self.folder, self.options = f"redis://{proxy.address}/f", {"concurrency": 1, "grace": 0}
        self._client.flushall()
        self._client.config_set("cluster-announce-port", proxy.address.rpartition(":")[2])

    def _request_nbytes(self, received):
        if not (array := re.match(rb"\*(\d+)\r\n", received)):
            return 0
        nbytes = array.end()
        for _ in range(int(array[1])):
            if not (string := re.compile(rb"\$(\d+)\r\n").match(received, nbytes)):
                return 0
            nbytes = string.end() + int(string[1]) + 2
        return nbytes if nbytes <= len(received) else 0

    def _refuse(self, link):
        link.client.sendall(b"-ERR refused\r\n")
        link.cut()

    def names(self):
        """Return the objects, and the keys that neither belong to one nor expire."""
        keys = {key.decode() for key in self._client.keys("*") if self._client.pttl(key) == -1}
        for key in [key for key in keys if key.count(":") == 1]:
            prefix = f"{key}:{json.loads(self._client.get(key))['generation']}:"
            keys = {other for other in keys if not other.startswith(prefix)}
        return {key.removeprefix("aiotensor:f/") for key in keys}

    def expire_leases(self, monkeypatch):
        for claim in self._client.keys("*:journal:*"):
            self._client.delete(claim)
        if table := self._client.get("aiotensor::commits"):
            self._client.set("aiotensor::commits", re.sub(rb'(due\\":)[\d.]+', rb"\g<1>0", table))
