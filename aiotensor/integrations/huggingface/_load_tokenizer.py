"""`load_tokenizer`, which creates a tokenizer from a model's files.

transformers reads tokenizers only from a folder, so the files spend a moment in a private
temporary one. Only files of the kinds that tokenizers read go there, and never any code.
"""

import codecs
import json
import re
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from aiotensor.api.client import AnyClient
from aiotensor.api.docstrings import with_option_docs
from aiotensor.api.options import URL, StorageOptions
from aiotensor.core.calls import public_call
from aiotensor.core.errors import FormatError, NotFoundError
from aiotensor.integrations.huggingface._files import (
    CONFIG,
    HOW_TO_ADD_FILES,
    open_model,
    parse_json,
    read_files,
)
from aiotensor.integrations.huggingface._worker import worker_for
from aiotensor.pipeline.keys import Keys, Trust
from aiotensor.pipeline.open_options import Verify

_TOKENIZER_CONFIG = "tokenizer_config.json"
_SETTINGS_FILE = re.compile(
    r"""
      (tokenizer_config | special_tokens_map | added_tokens) \.json
    | (chat_template | additional_chat_templates/[^/]+) \.jinja
    """,
    re.VERBOSE,
)
_VOCABULARY_FILE = re.compile(
    r"""
      (tokenizer | tekken | byte_maps | emoji | normalizer | word_\w+ | [\w-]*vocab[\w-]*) \.json
    | (vocab | merges | dict) \.txt | [\w.-]+ \.(model(\.v\d+)? | spm | codes | tokenizer)
    """,
    re.VERBOSE,
)
# The settings become arguments of the tokenizer's class, and these would name a path or code.
_UNSAFE_SETTING = re.compile(
    r".*_(files?|path|dir|spm)|vocab|merges|init_inputs|mecab_option|auto_map|trust_remote_code"
)


@with_option_docs
@public_call
async def load_tokenizer(
    url: URL,
    cls: type | None = None,
    *,
    verify: Verify = True,
    expect: str | None = None,
    trust: Trust = None,
    key: Keys = None,
    client: AnyClient = None,
    storage_options: StorageOptions = None,
    **overrides: Any,
) -> Any:
    """Load the tokenizer that is stored with a model, and its chat templates.

    No weights are fetched, and code in the model's files is never run. The tokenizer's files are
    written to a temporary folder that only this user can read, and deleted before the call returns.

    Args:
        url: The model: an .aiot file that has its tokenizer, or a model folder on any store.
        cls: The tokenizer's class. By default, `AutoTokenizer` chooses it.
        **overrides: Settings of the tokenizer to change, such as `padding_side="left"`.

    Returns:
        The tokenizer.

    Raises:
        NotFoundError: Nothing is stored at the URL, or the model has no tokenizer.
        FormatError: The tokenizer's files are invalid, or it needs its own code.
        WrongKeyError: None of the keys opens the checkpoint.
        AiotensorError: The checkpoint cannot be read, as for `aiotensor.load`.
        ImportError: transformers is not installed.
        TypeError, ValueError: An argument is wrong.

    Example:
        from aiotensor.integrations import huggingface
        from transformers import ByT5Tokenizer, GPT2Config, GPT2LMHeadModel

        model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=1, n_embd=8))
        await huggingface.save_model(model, "model.aiot", tokenizer=ByT5Tokenizer())
        tokenizer = await huggingface.load_tokenizer("model.aiot")
        print(tokenizer("Hello").input_ids)
    """
    if "trust_remote_code" in overrides:
        raise TypeError(
            "trust_remote_code is not an option; import the tokenizer's class and pass it as cls"
        )
    if cls is not None and not hasattr(cls, "from_pretrained"):
        raise TypeError(f"cls must be a tokenizer class of transformers, not {cls!r}")
    with worker_for(url) as worker:
        await worker.require("transformers")
        async with open_model(
            url,
            verify=verify,
            expect=expect,
            trust=trust,
            key=key,
            client=client,
            storage_options=storage_options,
        ) as checkpoint:
            names = [
                name
                for name in checkpoint.files
                if _SETTINGS_FILE.fullmatch(name) or _VOCABULARY_FILE.fullmatch(name)
            ]
            if not names:
                raise NotFoundError(f"the model has no tokenizer; {HOW_TO_ADD_FILES}")
            files = await read_files(checkpoint, CONFIG, *names)
        return await worker.run(_build_tokenizer, files, cls, overrides)


def _build_tokenizer(files: dict[str, bytes], cls: Any, overrides: dict[str, Any]) -> Any:
    from transformers import AutoTokenizer, PreTrainedConfig  # only in a worker

    from aiotensor.integrations.huggingface import _config

    options = {**overrides, "local_files_only": True, "trust_remote_code": False}
    if cls in (None, AutoTokenizer):
        _check_class(files)
        cls, options["config"] = AutoTokenizer, PreTrainedConfig()
        if CONFIG in files:
            with suppress(FormatError):  # a model that transformers lacks may have a usual one
                options["config"] = _config.read_config(files, None, {})
    with tempfile.TemporaryDirectory(prefix="aiotensor-") as folder:
        for name in files:
            path = Path(folder, name)
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(_safe_content(files, name))
        try:
            tokenizer = cls.from_pretrained(folder, **options)
        except ImportError:
            raise
        except Exception as error:  # the tokenizers package raises the bare class
            for name in files:
                if name.endswith(".json"):
                    parse_json(files, name)  # raises an error that names the file, if it is bad
            raise FormatError(
                f"transformers cannot make a tokenizer from {sorted(files)}: {error}"
            ) from error
    # Without a vocabulary, transformers quietly makes a tokenizer that knows no words.
    if tokenizer.vocab_files_names and not any(map(_VOCABULARY_FILE.fullmatch, files)):
        raise NotFoundError(
            f"the model has none of {sorted(tokenizer.vocab_files_names.values())}; "
            f"{HOW_TO_ADD_FILES}"
        )
    tokenizer.name_or_path = ""
    # `save_pretrained` would write these paths into the tokenizer's settings.
    for name, value in list(tokenizer.init_kwargs.items()):
        if isinstance(value, str) and value.startswith(folder):
            del tokenizer.init_kwargs[name]
    return tokenizer


def _check_class(files: dict[str, bytes]) -> None:
    """Raise if the files name a class that is their own code, or that is not a tokenizer."""
    from transformers import PreTrainedTokenizerBase
    from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

    for file in files.keys() & {_TOKENIZER_CONFIG, CONFIG}:
        settings = parse_json(files, file)
        name = settings.get("tokenizer_class")
        cls = tokenizer_class_from_name(name) if isinstance(name, str) else None
        if cls is None and file == _TOKENIZER_CONFIG and "auto_map" in settings:
            raise FormatError(
                f"the tokenizer {name!r} needs the model's own code, which aiotensor never runs; "
                "if you trust that code, import the class yourself and pass it as cls"
            )
        # A class whose package is not installed is a stand-in, which raises `ImportError` later.
        if cls is None or getattr(cls, "is_dummy", False):
            continue
        if not (isinstance(cls, type) and issubclass(cls, PreTrainedTokenizerBase)):
            raise FormatError(f"{file} names {name!r}, which is not a tokenizer; pass one as cls")


def _safe_content(files: dict[str, bytes], name: str) -> bytes:
    if name == CONFIG or (name.endswith(".json") and _SETTINGS_FILE.fullmatch(name)):
        # The keys of added_tokens.json are tokens, and may be any word.
        is_unsafe = None if name == "added_tokens.json" else _is_unsafe
        return json.dumps(parse_json(files, name, is_unsafe)).encode()
    return files[name].removeprefix(codecs.BOM_UTF8) if name.endswith(".json") else files[name]


def _is_unsafe(key: str, _value: object) -> bool:
    return bool(_UNSAFE_SETTING.fullmatch(key))
