"""Reading a model's JSON files and tensors from an open checkpoint."""

import json
import re
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from aiotensor.api.load import load_from
from aiotensor.api.open import Checkpoint
from aiotensor.api.open import open as open_checkpoint
from aiotensor.api.options import URL
from aiotensor.core import urls
from aiotensor.core.errors import AccessError, FormatError, NotFoundError
from aiotensor.core.tasks import run_all
from aiotensor.format import folders
from aiotensor.pipeline.selection import Select, Selection
from aiotensor.tensors.options import TensorOptions

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"
WEIGHTS_SUFFIXES = (".aiot", ".safetensors")

HOW_TO_ADD_FILES = (
    "save it with save_model, or convert its folder with files=True (--files on the command line)"
)

# transformers writes these floats as {"__float__": "NaN"}, because JSON has no words for them.
_TAGGED_FLOATS = ("NaN", "Infinity", "-Infinity")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@asynccontextmanager
async def open_model(url: URL, **options: Any) -> AsyncIterator[Checkpoint]:
    """Like `aiotensor.open`, but a folder's URL needs no final "/", as in `save_model`."""
    async with AsyncExitStack() as stack:
        try:
            checkpoint = await stack.enter_async_context(open_checkpoint(url, **options))
        except (NotFoundError, AccessError) as error:
            if isinstance(error, NotFoundError) and _may_be_hub_name(url):
                error.args = (f"{error.args[0]}; for a model on the hub, pass hf://{url}",)
            # Stores that cannot list, such as HTTP and Redis, know a folder only by that "/".
            is_remote = isinstance(url, str) and urls.scheme_of(url)
            if not is_remote or urls.path_of(str(url)).endswith(("/", *WEIGHTS_SUFFIXES)):
                raise
            folder = urls.with_name_suffix(str(url), "/")
            try:
                checkpoint = await stack.enter_async_context(open_checkpoint(folder, **options))
            except (NotFoundError, AccessError):
                raise error from None
        yield checkpoint


def _may_be_hub_name(url: URL) -> bool:
    """Return True for a name such as "org/model", which `from_pretrained` would take."""
    return isinstance(url, str) and bool(_HUB_NAME.fullmatch(url)) and not folders.format_of(url)


async def read_files(checkpoint: Checkpoint, *names: str) -> dict[str, bytes]:
    """Return the content of each of the files `names` that the checkpoint has."""
    present = [name for name in names if name in checkpoint.files]
    contents = await run_all(checkpoint.read_file(name) for name in present)
    return dict(zip(present, contents, strict=True))


async def read_tensors(checkpoint: Checkpoint, select: Select = None, **options: Any) -> Any:
    """Return `{name: tensor}`. Unlike a stream, this puts no limit on reading ahead."""
    selection = Selection(select, flat=True)
    return await load_from(checkpoint._session, selection, TensorOptions(**options), mmap=False)


def parse_json(
    files: dict[str, bytes], name: str, is_unsafe: Callable[[str, Any], bool] | None = None
) -> dict[str, Any]:
    """Parse a file of settings. Entries for which `is_unsafe` is true are dropped, at any depth."""

    def convert_object(entries: dict[str, Any]) -> Any:
        if len(entries) == 1 and entries.get("__float__") in _TAGGED_FLOATS:
            return float(entries["__float__"])
        return {k: v for k, v in entries.items() if not (is_unsafe and is_unsafe(k, v))}

    try:
        # Given bytes, the parser detects the encoding and skips a byte order mark.
        settings = json.loads(files[name], object_hook=convert_object)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(settings, dict):
        raise FormatError(f"{name} must hold a JSON object")
    return settings
