"""A server that loads a LoRA adapter for each request, and swaps its base model under traffic.

    python -m examples.lora_server FOLDER_URL

The folder holds `base/<version>.aiot` and `adapters/<name>.aiot`.

    POST /predict/<name>    Run the model with an adapter, on a JSON list of 16 numbers.
    POST /swap/<version>    Replace the base model's weights.
    GET /stats              Return the client's counters.
"""

import asyncio
import sys
from dataclasses import asdict

import torch
from aiohttp import web

import aiotensor

WIDTH = 16


class Server:
    """The request handlers, and the model and the client that they share."""

    def __init__(self, folder):
        self._folder = folder
        # All requests share one client, so that one memory budget covers all their loads.
        self._client = aiotensor.Client()
        self._model_lock = asyncio.Lock()
        with aiotensor.empty_weights():
            self._model = torch.nn.Linear(WIDTH, WIDTH)

    async def _load_base(self, version):
        # The new weights are fetched and verified while requests continue. The lock is held only
        # while they are put into the model.
        url = f"{self._folder}/base/{version}.aiot"
        await aiotensor.load_into(
            self._model, url, atomic=True, lock=self._model_lock, client=self._client
        )

    async def predict(self, request):
        inputs = torch.tensor(await request.json(), dtype=torch.float32)
        url = f"{self._folder}/adapters/{request.match_info['name']}.aiot"
        # If the HTTP client disconnects, aiohttp cancels this handler, which stops the load.
        adapter = await aiotensor.load(url, client=self._client)
        async with self._model_lock:
            with torch.no_grad():
                outputs = self._model(inputs) + adapter["up"] @ (adapter["down"] @ inputs)
        return web.json_response(outputs.tolist())

    async def swap(self, request):
        await self._load_base(request.match_info["version"])
        return web.Response(status=204)

    async def stats(self, request):
        return web.json_response(asdict(self._client.stats))

    async def lifespan(self, application):
        """Load the first base model at startup, and close the client at shutdown."""
        async with self._client:
            await self._load_base("initial")
            yield


@web.middleware
async def storage_errors(request, handler):
    """Answer 404 for a missing checkpoint, and 502 for any other aiotensor error."""
    try:
        return await handler(request)
    except aiotensor.NotFoundError:
        raise web.HTTPNotFound from None
    except aiotensor.AiotensorError as error:
        raise web.HTTPBadGateway(text=type(error).__name__) from None


def application(folder):
    server, app = Server(folder), web.Application(middlewares=[storage_errors])
    app.cleanup_ctx.append(server.lifespan)
    # The patterns keep a request from naming anything outside the folder.
    app.router.add_post(r"/predict/{name:[\w-]+}", server.predict)
    app.router.add_post(r"/swap/{version:[\w-]+}", server.swap)
    app.router.add_get("/stats", server.stats)
    return app


if __name__ == "__main__":
    web.run_app(application(sys.argv[1]), host="127.0.0.1", handler_cancellation=True)
