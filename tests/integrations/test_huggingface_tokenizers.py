"""`load_tokenizer`, and `save_model` with a tokenizer."""

import codecs
import json
import stat
import tempfile
from pathlib import Path

import pytest
import sentencepiece
import transformers

import aiotensor
from aiotensor.integrations import huggingface
from tests.integrations.huggingface_models import (
    edit_json,
    llama,
    offline,  # noqa: F401
)

pytestmark = pytest.mark.usefixtures("offline")
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "hello", "world"]
CHAT = [{"role": "user", "content": "hello"}]


def word_tokenizer():
    return transformers.BertTokenizer(vocab={word: number for number, word in enumerate(WORDS)})


@pytest.fixture
def saved(tmp_path):
    llama().save_pretrained(tmp_path / "saved")
    word_tokenizer().save_pretrained(tmp_path / "saved")
    return tmp_path / "saved"


async def test_chat_templates_return_from_an_object_and_from_a_folder(path, tmp_path):
    tokenizer, key = word_tokenizer(), aiotensor.generate_key()
    tokenizer.chat_template = {"default": "{{ messages[0].content }} world", "tools": "world"}
    await huggingface.save_model(llama(), path, tokenizer=tokenizer, key=key)
    loaded = await huggingface.load_tokenizer(path, key=key, padding_side="left")
    await huggingface.save_model(llama(), tmp_path / "again", tokenizer=loaded)
    for copy in (
        loaded,
        await huggingface.load_tokenizer(tmp_path / "again"),
        transformers.AutoTokenizer.from_pretrained(tmp_path / "again"),
    ):
        assert (copy.chat_template, copy.padding_side) == (tokenizer.chat_template, "left")
        assert copy.apply_chat_template(CHAT)["input_ids"] == [5, 6]


@pytest.mark.parametrize("kind", ["BertTokenizer", "BertGenerationTokenizer"])
async def test_a_tokenizer_outlives_its_vocabulary_file(kind, tmp_path, path, monkeypatch):
    folder, temporary = tmp_path / "model", tmp_path / "temporary"
    llama().save_pretrained(folder)
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": kind}))
    if kind == "BertTokenizer":
        (folder / "vocab.txt").write_text("\n".join(WORDS))
    else:
        with (folder / "spiece.model").open("wb") as file:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(["hello world"]), model_writer=file, vocab_size=11
            )
    cls = getattr(transformers, kind)
    expected = cls.from_pretrained(folder)("hello world")
    temporary.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))

    tokenizer = await huggingface.load_tokenizer(folder, cls)
    await huggingface.save_model(llama(), path, tokenizer=tokenizer)

    assert list(temporary.iterdir()) == []
    assert bytes(temporary) not in path.read_bytes()
    assert tokenizer("hello world") == expected
    assert (await huggingface.load_tokenizer(path, cls))("hello world") == expected


async def test_the_folder_is_private_and_has_no_code_or_paths(saved):
    class Watching(transformers.BertTokenizer):
        @classmethod
        def from_pretrained(cls, folder, **options):
            seen["mode"] = stat.S_IMODE(Path(folder).stat().st_mode)
            seen["files"] = {path.name: path.read_text() for path in Path(folder).iterdir()}
            return transformers.BertTokenizer.from_pretrained(folder, **options)

    seen, outside = {}, str(saved.parent / "outside.json")
    paths = dict.fromkeys(["vocab", "vocab_file", "tokenizer_file", "gguf_file"], outside)
    paths |= {"fast_tokenizer_files": [outside], "init_inputs": [outside]}
    edit_json(saved / "tokenizer_config.json", sp_model_kwargs={"model_file": outside}, **paths)
    (saved / "special_tokens_map.json").write_text(json.dumps(paths))
    (saved / "tokenizer.py").write_text("raise SystemExit")

    tokenizer = await huggingface.load_tokenizer(saved, Watching)

    assert tokenizer("hello").input_ids == [2, 5, 3]
    assert seen["mode"] == 0o700
    assert "tokenizer.py" not in seen["files"]
    assert outside not in "".join(seen["files"].values())


async def test_a_class_from_the_files_must_be_a_tokenizer_of_transformers(saved):
    settings = saved / "tokenizer_config.json"
    edit_json(settings, tokenizer_class="AutoModel")
    with pytest.raises(aiotensor.FormatError, match="not a tokenizer"):
        await huggingface.load_tokenizer(saved)
    edit_json(settings, tokenizer_class="Own", auto_map={"AutoTokenizer": ["own.Own", None]})
    with pytest.raises(aiotensor.FormatError, match="import the class yourself"):
        await huggingface.load_tokenizer(saved)
    tokenizer = await huggingface.load_tokenizer(saved, transformers.BertTokenizer)
    assert tokenizer("hello").input_ids == [2, 5, 3]


async def test_json_with_a_byte_order_mark_loads_and_bad_json_is_named(saved):
    for path in saved.glob("*.json"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    assert (await huggingface.load_tokenizer(saved))("hello").input_ids == [2, 5, 3]
    (saved / "tokenizer.json").write_text("{")
    with pytest.raises(aiotensor.FormatError, match=r"tokenizer\.json is not valid JSON"):
        await huggingface.load_tokenizer(saved)


async def test_a_missing_vocabulary_is_an_error(saved):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (saved / name).unlink()
        with pytest.raises((aiotensor.NotFoundError, aiotensor.FormatError), match="tokenizer"):
            await huggingface.load_tokenizer(saved)
