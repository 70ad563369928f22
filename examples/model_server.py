"""A text generation server that starts from an encrypted bucket, and swaps weights under traffic.

Publish a model, and start the server on it:

    aiotensor keygen weights.key
    aiotensor convert hf://HuggingFaceTB/SmolLM2-135M-Instruct s3://bucket/chat/models/v1.aiot \\
        --files --new-key-file weights.key
    python -m examples.model_server s3://bucket/chat v1 --key-file weights.key

A trainer adds `models/<version>.aiot` and `adapters/<name>.aiot` with `huggingface.save_model`.

    POST /generate            {"prompt": "...", "adapter": null} gives {"text", "version"}.
    POST /models/<version>    Swap in other weights of the same architecture.
    POST /adapters/<name>     Load a PEFT adapter, or load it again after it has changed.
    GET /stats                The client's counters.

The server has no authentication, so it listens only on this machine.
"""

import argparse
import asyncio
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path

import msgspec
from aiohttp import web

import aiotensor
from aiotensor.integrations import huggingface

MAX_PROMPT_TOKENS = 256
MAX_NEW_TOKENS = 32


class Query(msgspec.Struct, forbid_unknown_fields=True):
    prompt: str
    adapter: str | None = None


class Server:
    """The request handlers, and the model that they share."""

    def __init__(self, folder: str, version: str, key: bytes) -> None:
        self._folder = folder.rstrip("/")
        self._version = version
        # With one client, one memory budget and one pool of connections cover all loads.
        self._client = aiotensor.Client()
        self._access = {"key": key, "client": self._client}
        self._adapters: set[str] = set()
        # Whoever uses or changes the model holds the first lock. The second keeps updates in order.
        self._model_lock = asyncio.Lock()
        self._update_lock = asyncio.Lock()

    async def lifespan(self, application: web.Application):
        """Load the model before the first request, and close the client after the last."""
        url = f"{self._folder}/models/{self._version}.aiot"
        async with self._client:
            self._model = await huggingface.load_model(url, **self._access)
            self._tokenizer = await huggingface.load_tokenizer(url, **self._access)
            yield

    async def generate(self, request: web.Request) -> web.Response:
        query = msgspec.json.decode(await request.read(), type=Query)
        async with self._model_lock:
            if query.adapter not in (None, *self._adapters):
                raise web.HTTPNotFound(text="no such adapter is loaded")
            text = await asyncio.to_thread(self._generate, query)
            return web.json_response({"text": text, "version": self._version})

    def _generate(self, query: Query) -> str:
        inputs = self._tokenizer(query.prompt, return_tensors="pt")
        length = inputs.input_ids.shape[1]
        if not 0 < length <= MAX_PROMPT_TOKENS:
            raise web.HTTPBadRequest(text=f"a prompt has 1 to {MAX_PROMPT_TOKENS} tokens")
        if query.adapter:
            self._model.set_adapter(query.adapter)
        wants_base = self._adapters and not query.adapter
        with self._model.disable_adapter() if wants_base else nullcontext():
            tokens = self._model.generate(**inputs, max_new_tokens=MAX_NEW_TOKENS, do_sample=False)
        return self._tokenizer.decode(tokens[0, length:], skip_special_tokens=True)

    async def swap_model(self, request: web.Request) -> web.Response:
        version = request.match_info["version"]

        @asynccontextmanager
        async def switching():
            # The label changes under the same lock as the weights, so no reply is mislabelled.
            async with self._model_lock:
                yield
                self._version = version

        # Requests go on while the weights are fetched and verified. They wait only for the copy.
        async with self._update_lock:
            url = f"{self._folder}/models/{version}.aiot"
            await huggingface.update_model(self._model, url, lock=switching(), **self._access)
        return web.Response(status=204)

    async def load_adapter(self, request: web.Request) -> web.Response:
        name = request.match_info["name"]
        url = f"{self._folder}/adapters/{name}.aiot"

        @asynccontextmanager
        async def attaching():
            # The first adapter wraps the model, so the lock is kept until the wrapper is in place.
            await held.enter_async_context(self._model_lock)
            yield

        async with self._update_lock, AsyncExitStack() as held:
            try:
                self._model = await huggingface.load_adapter(
                    self._model, url, name, lock=attaching(), **self._access
                )
            except ValueError as error:  # a name that PEFT cannot use
                raise web.HTTPBadRequest(text=str(error)) from None
            self._adapters.add(name)
        return web.Response(status=204)

    async def stats(self, request: web.Request) -> web.Response:
        return web.json_response(asdict(self._client.stats))


@web.middleware
async def errors_as_replies(request: web.Request, handler) -> web.StreamResponse:
    """Answer with the cause. After any of these errors, the model is as it was."""
    try:
        return await handler(request)
    except msgspec.MsgspecError as error:
        raise web.HTTPBadRequest(text=str(error)) from None
    except aiotensor.NotFoundError as error:
        raise web.HTTPNotFound(text=str(error)) from None
    except aiotensor.MismatchError as error:
        raise web.HTTPConflict(text=str(error)) from None
    except aiotensor.AiotensorError as error:
        raise web.HTTPBadGateway(text=str(error)) from None


def application(folder: str, version: str, key: bytes) -> web.Application:
    server, app = Server(folder, version, key), web.Application(middlewares=[errors_as_replies])
    app.cleanup_ctx.append(server.lifespan)
    app.router.add_post("/generate", server.generate)
    # The patterns keep a request from naming anything outside the folder.
    app.router.add_post(r"/models/{version:[\w-]+}", server.swap_model)
    app.router.add_post(r"/adapters/{name:[\w-]+}", server.load_adapter)
    app.router.add_get("/stats", server.stats)
    return app


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", help="the URL of the folder that has models/ and adapters/")
    parser.add_argument("version", help="the model to start with")
    parser.add_argument("--key-file", type=Path, required=True, help="a file from aiotensor keygen")
    parser.add_argument("--port", type=int, default=8080)
    arguments = parser.parse_args()
    key = bytes.fromhex(arguments.key_file.read_text("utf-8-sig"))
    # aiohttp does not cancel a handler whose client has left. That matters here: a cancelled
    # handler would release the lock while its thread still used the model.
    app = application(arguments.folder, arguments.version, key)
    web.run_app(app, host="127.0.0.1", port=arguments.port)


if __name__ == "__main__":
    main()
