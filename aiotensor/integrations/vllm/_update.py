"""`update_weights`, which replaces the weights of a running engine.

The workers overwrite their weights in place, because a second copy would not fit on most GPUs. So
an update has two steps:

1. *Prepare* finds every problem that can be found without writing. The engine goes on serving.
2. *Swap* streams the new checkpoint into the workers, while no request runs. If that fails, they
   load the old checkpoint again. If that fails too, the engine is shut down, so that it can never
   answer from a mix of two versions.
"""

import asyncio
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

from aiotensor import SourceChangedError
from aiotensor.core.errors import error_context
from aiotensor.core.tasks import run_shielded, wait_all
from aiotensor.integrations.vllm._settings import CLIENT_SETTINGS, KEY_SETTINGS, PathLike, Settings
from aiotensor.integrations.vllm._versions import Weights
from aiotensor.integrations.vllm._worker import Reply, error_in

# Calls a method of every worker with a tuple of arguments, and returns their replies.
_CallWorkers = Callable[[str, tuple[Any, ...]], list[Reply]]

_SHUT_DOWN = (
    "the update stopped halfway and the old weights could not be restored, so the engine has been "
    "shut down; start a new one"
)
_locks: WeakKeyDictionary[Any, asyncio.Lock] = WeakKeyDictionary()


@dataclass
class _Update:
    """One update of one engine. Its methods block."""

    call_workers: _CallWorkers
    new: Settings
    inherit_key: bool
    expect: str | None
    verify_first: bool

    def prepare(self, stop: threading.Event | None = None) -> None:
        """Check the new checkpoint, and pin its version. Setting `stop` ends the check early."""
        described = self._ask("aiotensor_describe")
        self._old = Settings(**described["settings"])
        self.new = self._with_inherited_settings(self.new)
        version = self._ask("aiotensor_check", self.new.to_dict())["version"]
        if self.verify_first or self.expect is not None:
            with error_context(self.new.read_url()), self.new.open(expect=self.expect) as opened:
                weights = Weights(opened, version, described["ties"])
                for _ in weights if self.verify_first else ():
                    if stop and stop.is_set():
                        return
                version = weights.version
        self.new = replace(self.new, version=version)

    def swap(self) -> Exception | None:
        """Load the new checkpoint. Return None, or the error after which the old one is in place.

        If this method raises, the workers may hold a mix of both.
        """
        replies = self.call_workers("aiotensor_load", (self.new.to_dict(),))
        error = error_in(replies)
        if not error and len({reply["version"] for reply in replies}) > 1:
            error = SourceChangedError("the ranks read different versions of the checkpoint")
        if error and any(reply["written"] for reply in replies):
            replies = self.call_workers("aiotensor_load", (self._old.to_dict(),))
            if second_error := error_in(replies):
                raise second_error from error
        return error

    def _ask(self, method: str, *arguments: Any) -> Reply:
        replies = self.call_workers(method, arguments)
        if error := error_in(replies):
            raise error
        return replies[0]

    def _with_inherited_settings(self, new: Settings) -> Settings:
        groups: list[tuple[str, ...]] = [CLIENT_SETTINGS, ("trust_file",)]
        if self.inherit_key:
            groups.append(KEY_SETTINGS)
        if self._old.has_same_store(new.read_url()):
            groups.append(("storage_options", "storage_options_file"))
        for names in groups:
            if all(getattr(new, name) is None for name in names):
                new = replace(new, **{name: getattr(self._old, name) for name in names})
        return new


def _check_engine(vllm_config: Any) -> None:
    parallel = vllm_config.parallel_config
    if not parallel.worker_extension_cls:
        raise ValueError(
            "the engine cannot be updated; start it with the arguments from engine_args, or with "
            "worker_extension_cls='aiotensor.integrations.vllm.WorkerExtension'"
        )
    if parallel.data_parallel_size > 1:
        # vLLM returns only the first replica's replies, so another's failure would go unnoticed.
        raise ValueError("an engine with data_parallel_size above 1 cannot be updated")


def update_weights(
    llm: Any,
    url: PathLike,
    *,
    key_file: PathLike | None = None,
    key_env: str | None = None,
    passphrase_file: PathLike | None = None,
    passphrase_env: str | None = None,
    inherit_key: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    storage_options_file: PathLike | None = None,
    expect: str | None = None,
    verify_first: bool = True,
    check_config: bool = True,
) -> None:
    """Replace the weights of a running `vllm.LLM`, and empty its prefix cache.

    The new checkpoint must have the tensor names and shapes of the one that the engine started
    with. The engine keeps its config and tokenizer. From now on, vLLM's `reload_weights` reads
    the new checkpoint. It may be a delta. If the engine has a `trust_file`, it must be signed.

    After an `AiotensorError`, the engine still has its old weights.

    Args:
        llm: An engine that was started with `engine_args`, and that has no unfinished requests.
        url: The new checkpoint, on any store. vLLM does not log the arguments of an update, so
            this URL and the storage options may hold secrets.
        key_file: The file that holds the key. This process and every worker read it.
        key_env: The environment variable that holds the key. The workers see only the variables
            that were set when the engine started.
        passphrase_file: The file that holds the passphrase.
        passphrase_env: The environment variable that holds the passphrase.
        inherit_key: If you name no key, the key of the engine's current checkpoint is used. Pass
            False to go from an encrypted checkpoint to an unencrypted one.
        storage_options: The settings of the store. If you pass neither this nor
            `storage_options_file`, and the store is the same, the engine's settings are used.
        storage_options_file: A JSON file with more settings of the store.
        expect: The digest that the checkpoint must have.
        verify_first: True reads the whole checkpoint once in this process, before any worker
            changes. False saves that read, but the workers then find damage only halfway, and
            have to load the old checkpoint again.
        check_config: False accepts a checkpoint whose config.json differs from the engine's.

    Raises:
        MismatchError: The checkpoint's tensors or config do not fit the engine.
        AiotensorError: The checkpoint cannot be read, as in `aiotensor.load`.
        TypeError, ValueError: An argument is wrong, or the engine cannot be updated.
        RuntimeError: vLLM failed. If the old weights could not be restored, the message says that
            the engine has been shut down. Ctrl-C while the workers load also shuts it down.

    Example:
        llm = LLM(**engine_args("s3://bucket/v1.aiot", key_file="model.key"))
        update_weights(llm, "s3://bucket/v2.aiot")
    """
    if not hasattr(llm, "llm_engine"):
        raise TypeError("llm must be a vllm.LLM; for an AsyncLLM, use update_weights_async")
    engine = llm.llm_engine
    _check_engine(engine.vllm_config)
    if engine.has_unfinished_requests():
        raise ValueError("the engine has unfinished requests; wait for them before an update")
    settings = Settings.from_arguments(
        url=url,
        key_file=key_file,
        key_env=key_env,
        passphrase_file=passphrase_file,
        passphrase_env=passphrase_env,
        storage_options=storage_options,
        storage_options_file=storage_options_file,
        check_config=check_config,
    )

    def call_workers(method: str, arguments: tuple[Any, ...]) -> list[Reply]:
        return list(llm.collective_rpc(method, args=arguments))

    update = _Update(call_workers, settings, inherit_key, expect, verify_first)
    update.prepare()
    try:
        error = update.swap()
        engine.reset_encoder_cache()
        if not llm.reset_prefix_cache(reset_running_requests=True, reset_connector=True):
            raise RuntimeError("vLLM did not empty its prefix cache")
    except BaseException as failure:
        engine.engine_core.shutdown()
        if isinstance(failure, Exception):
            raise RuntimeError(_SHUT_DOWN) from failure
        raise
    if error:
        raise error


async def update_weights_async(
    engine: Any,
    url: PathLike,
    *,
    key_file: PathLike | None = None,
    key_env: str | None = None,
    passphrase_file: PathLike | None = None,
    passphrase_env: str | None = None,
    inherit_key: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    storage_options_file: PathLike | None = None,
    expect: str | None = None,
    verify_first: bool = True,
    check_config: bool = True,
) -> None:
    """Replace the weights of a running `AsyncLLM`, which may be answering requests.

    The engine goes on serving while the checkpoint is verified. Then the running requests finish
    with the old weights, and new ones wait until the workers have loaded. A request that vLLM has
    preempted, or that you have frozen, keeps its tokens and goes on with the new weights. An engine
    that you have paused stays paused. Updates of one engine take turns.

    Cancelling the call leaves the old weights or the new ones: once the engine is pausing, the
    update runs to its end first.

    Args:
        engine: An `AsyncLLM` that was started with `engine_args`.
        url: The new checkpoint. This argument and all the others are as for `update_weights`,
            and so are the errors.

    Example:
        engine = AsyncLLM.from_engine_args(AsyncEngineArgs(**engine_args("s3://bucket/v1.aiot")))
        await update_weights_async(engine, "s3://bucket/v2.aiot")
    """
    if not hasattr(engine, "pause_generation"):
        raise TypeError("engine must be an AsyncLLM; for a vllm.LLM, use update_weights")
    _check_engine(engine.vllm_config)
    settings = Settings.from_arguments(
        url=url,
        key_file=key_file,
        key_env=key_env,
        passphrase_file=passphrase_file,
        passphrase_env=passphrase_env,
        storage_options=storage_options,
        storage_options_file=storage_options_file,
        check_config=check_config,
    )
    loop = asyncio.get_running_loop()

    def call_workers(method: str, arguments: tuple[Any, ...]) -> list[Reply]:
        call = engine.collective_rpc(method, args=arguments)
        return list(asyncio.run_coroutine_threadsafe(call, loop).result())

    update = _Update(call_workers, settings, inherit_key, expect, verify_first)
    async with _locks.setdefault(engine, asyncio.Lock()):
        stop = threading.Event()
        preparing = loop.run_in_executor(None, update.prepare, stop)
        try:
            await asyncio.shield(preparing)
        finally:
            stop.set()
            await wait_all([preparing])
        await run_shielded(_swap_while_paused(engine, update))


async def _swap_while_paused(engine: Any, update: _Update) -> None:
    was_paused = await engine.is_paused()
    # Pausing empties the caches, and nothing fills them before the engine resumes. Requests that
    # the application has frozen stay frozen, and are computed again from their first token.
    try:
        await engine.pause_generation(mode="keep" if was_paused else "wait", clear_cache=True)
    except Exception:
        if not was_paused:  # vLLM stays paused if it cannot empty a cache
            await engine.resume_generation()
        raise
    try:
        error = await asyncio.to_thread(update.swap)
    except Exception as failure:
        await asyncio.to_thread(engine.engine_core.shutdown)
        raise RuntimeError(_SHUT_DOWN) from failure
    if not was_paused:
        await engine.resume_generation()
    if error:
        raise error
