"""Runs a vLLM engine in a new process whose output goes to a file, and calls functions there.

The functions below `Engine` run in that process.
"""

import asyncio
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

from aiotensor.integrations import vllm as integration
from harness.vllm_cpu import ENGINE_OPTIONS, ENVIRONMENT, PROMPT

# Longer than a block of the prefix cache, so that a stale block would change the answer.
LONG_PROMPT = " ".join([PROMPT + " Spain."] * 7 + [PROMPT])
llm = None


class Answer(NamedTuple):
    tokens: list[int]
    log_probability: float


class Engine:
    def __init__(self, pool, log):
        self._pool, self.log = pool, log

    def run(self, function, *args, **kwargs):
        return self._pool.submit(function, *args, **kwargs).result()


@contextmanager
def engine_process(log, *, separate_core=False, **environment):
    """Yield an `Engine` that has not started. `separate_core` gives its core its own process."""
    environment |= ENVIRONMENT | {"VLLM_ENABLE_V1_MULTIPROCESSING": str(int(separate_core))}
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, _set_up, (log, environment)) as pool:
        try:
            yield Engine(pool, log)
        finally:
            pool.submit(_stop).result()


def _set_up(log, environment):
    os.environ.update(environment)
    with log.open("ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)


def _stop():
    if llm is not None:
        getattr(llm, "llm_engine", llm).engine_core.shutdown()


def start(**arguments):
    global llm
    from vllm import LLM

    llm = LLM(**ENGINE_OPTIONS | arguments)


def _sampling():
    from vllm import SamplingParams

    return SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0)


def _answer(output):
    [completion] = output.outputs
    return Answer(list(completion.token_ids), completion.cumulative_logprob)


def generate():
    [output] = llm.generate(LONG_PROMPT, _sampling(), use_tqdm=False)
    return _answer(output)


def generation_error():
    """Return the name of the error that `generate` raises. vLLM's errors cannot be pickled."""
    try:
        generate()
    except Exception as error:
        return type(error).__name__


def count_cached_tokens():
    [output] = llm.generate(LONG_PROMPT, _sampling(), use_tqdm=False)
    return output.num_cached_tokens


def update(url, **options):
    integration.update_weights(llm, url, **options)


def reload(**options):
    llm.collective_rpc("reload_weights", kwargs=options)
    llm.reset_prefix_cache()


def update_under_traffic(arguments, bad_url, new_url):
    """Start an `AsyncLLM`, and keep it busy during a failed update and then a good one.

    Returns the first update's error, the answers up to its end, and all the later answers.
    """
    from vllm import AsyncEngineArgs
    from vllm.v1.engine.async_llm import AsyncLLM

    async def ask(engine):
        async for output in engine.generate(LONG_PROMPT, _sampling(), os.urandom(8).hex()):
            last = output
        return _answer(last)

    async def ask_during(engine, url, **options):
        updating = asyncio.create_task(integration.update_weights_async(engine, url, **options))
        answers = []
        while not updating.done():
            answers += await asyncio.gather(ask(engine), ask(engine))
        return updating.exception(), [*answers, await ask(engine)]

    async def main():
        engine = AsyncLLM.from_engine_args(AsyncEngineArgs(**ENGINE_OPTIONS | arguments))
        try:
            error, before = await ask_during(engine, bad_url, verify_first=False)
            no_error, after = await ask_during(engine, new_url)
            if no_error:
                raise no_error
            return error, before, after
        finally:
            engine.shutdown()

    return asyncio.run(main())
