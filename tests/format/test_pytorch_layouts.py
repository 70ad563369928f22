"""The tar layout of `torch.save`, and bytes that are missing or left over in any layout."""

import collections
import io
import zipfile
from contextlib import suppress

import pytest
import safetensors.torch
import torch

from aiotensor import AiotensorWarning, FormatError, IntegrityError, LimitError, sync
from aiotensor.format.parsing import ObjectInfo
from aiotensor.format.pytorch import archive, legacy, tar
from tests.golden import values as golden_values
from tests.support.compare import assert_same, raw
from tests.support.forge import index_of, saved, with_index
from tests.support.samples import flipped
from tests.support.torch_files import tar_members, tar_of, tar_saved, torch_saved

STATE = {"w": torch.arange(6.0).view(2, 3), "steps": torch.tensor([7, 8])}


def load(data, **options):
    return sync.load(io.BytesIO(data), **options)


def parse(reader, data):
    """Run a parser with a short head, so that it has to ask for most bytes."""
    parser, answer = reader.parse(ObjectInfo("", len(data), data[:600])), None
    try:
        while span := parser.send(answer):
            assert 0 <= span.offset <= span.offset + span.nbytes <= len(data)
            answer = data[span.offset : span.offset + span.nbytes]
    except StopIteration as end:
        return end.value


def test_the_tar_layout_loads_as_torch_loads_it(path):
    large = torch.arange(60_000.0).view(200, 300)
    weights = collections.OrderedDict(STATE, large=large, view=large.T[5:9], tied=large)
    path.write_bytes(tar_saved({"weights": weights, "p": torch.nn.Parameter(large[1]), "n": 3}))
    expected = torch.load(path, weights_only=False)
    loaded = sync.load(path)
    assert_same(loaded, expected)
    assert loaded["weights"]["tied"] is loaded["weights"]["large"]
    with pytest.raises(IntegrityError, match="no checksums"):
        sync.load(path, verify="required")


def test_other_tar_archives_are_named():
    with pytest.raises(FormatError, match=r"tar archive of 'model\.pt'.*extract"):
        load(tar_of({"model.pt": torch_saved(STATE)}))
    with pytest.raises(LimitError, match="members"):
        load(tar_of({str(n): b"" for n in range(100)}))


def test_a_name_in_another_format_does_not_look_like_tar():
    data = safetensors.torch.save({"x" * 247 + "ustar": STATE["w"]})
    assert data[257:262] == b"ustar" and len(load(data)) == 1


def test_truncation_at_every_byte_of_the_zip_and_legacy_layouts():
    for reader in (archive, legacy):
        data = torch_saved(STATE | {"more": [{1}, torch.nn.PReLU()]}, reader is archive)
        for length in range(len(data)):
            with pytest.raises(FormatError):
                parse(reader, data[:length])


def test_truncation_at_every_byte_of_the_tar_layout():
    members = tar_members(STATE)
    data = tar_of(members)
    # The archive is whole once it has one block of zeros after its last member.
    whole_nbytes = -(-len(data.rstrip(b"\0")) // 512) * 512 + 512
    for length in range(whole_nbytes):
        with pytest.raises(FormatError):
            parse(tar, data[:length])
    assert list(parse(tar, data[:whole_nbytes]).tree) == list(STATE)
    for name in ("pickle", "storages", "tensors"):
        content = members[name]
        for damaged in [content + b"\0", *(content[:length] for length in range(len(content)))]:
            with pytest.raises(FormatError):
                parse(tar, tar_of(members | {name: damaged}))


def test_a_damaged_pickle_gives_only_named_errors():
    data = torch_saved([golden_values.checkpoint(), torch.nn.PReLU()], is_zip=False)
    loaded_count = 0
    for position in range(0, len(data), 7):
        with suppress(FormatError):
            loaded_count += bool(parse(legacy, flipped(data, position, position % 8)))
    assert 0 < loaded_count < len(data) // 7


@pytest.mark.parametrize("write", [torch_saved, lambda state: torch_saved(state, False), tar_saved])
def test_trailing_bytes_are_a_warning_with_a_way_out(write):
    data = write(STATE)
    with pytest.warns(AiotensorWarning, match=rf"9 bytes after.*truncate the file to {len(data)} "):
        assert_same(load(data + b"tool-mark"), STATE)


def test_a_second_checkpoint_in_the_same_file_is_not_ignored():
    with pytest.warns(AiotensorWarning, match="another checkpoint"):
        assert_same(load(torch_saved(STATE, False) + torch_saved([1], False)), STATE)
    with pytest.raises(FormatError, match="several archives"):
        load(torch_saved(STATE) + torch_saved([1]))


def test_bytes_inserted_between_storages_are_an_error():
    data = torch_saved(STATE, False)
    first = min(data.index(raw(tensor)) for tensor in STATE.values())
    with pytest.raises(FormatError, match="3 bytes too many"):
        load(data[:first] + b"abc" + data[first:])


def test_members_that_the_pickle_does_not_use_are_named():
    with zipfile.ZipFile(file := io.BytesIO(torch_saved(STATE)), "a") as zipped:
        zipped.writestr("archive/data/9", b"1234")
        zipped.comment = b"a comment is part of the archive"
    with pytest.warns(AiotensorWarning, match="'archive/data/9'") as caught:
        assert_same(load(file.getvalue()), STATE)
    assert "after the zip archive" not in str(caught[0].message)
    members = tar_members(STATE) | {"notes": b"1", "pickle": tar_members({})["pickle"]}
    with pytest.warns(AiotensorWarning, match=r"(?s)'notes'.*2 storages"):
        assert load(tar_of(members)) == {}


def test_a_native_file_accounts_for_its_bytes():
    data = saved(STATE)
    for extra in (b"x", data):
        with pytest.raises(FormatError, match=rf"truncate a copy to {len(data)} bytes"):
            load(data + extra)
    _, keys, values = index_of(data)["tree"]
    with pytest.warns(AiotensorWarning, match="1 tensors that the index lists outside its tree"):
        load(with_index(data, tree=["dict", keys[:1], values[:1]]))


def test_a_file_that_was_filled_after_skip_data(path):
    with torch.serialization.skip_data():
        torch.save(STATE, path)
    with path.open("r+b") as file, zipfile.ZipFile(path) as zipped:
        for key, tensor in enumerate(STATE.values()):
            [entry] = [m for m in zipped.infolist() if m.filename.endswith(f"/data/{key}")]
            file.seek(entry.header_offset + 26)
            file.seek(sum(int.from_bytes(file.read(2), "little") for _ in range(2)), io.SEEK_CUR)
            file.write(raw(tensor))
    assert_same(torch.load(path), STATE)
    assert_same(sync.load(path), STATE)
    assert sync.verify(path).unchecked == list(STATE)
    with pytest.raises(IntegrityError, match="skip_data"):
        sync.load(path, verify="required")
