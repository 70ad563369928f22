"""Values that cannot be saved and wrong arguments are refused before anything is written."""

import io

import numpy
import pytest
import torch

import aiotensor

TENSOR = torch.ones(2, 2)


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *args, **kwargs):
        raise NotImplementedError


def tensor_with_freed_storage():
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    return tensor


def list_that_contains_itself():
    items = []
    items.append(items)
    return items


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("create_value", "cause"),
    [
        (TENSOR.to_sparse, "sparse"),
        (TENSOR.to_sparse_csr, "sparse"),
        (lambda: torch.quantize_per_tensor(TENSOR, 0.1, 0, torch.qint8), "quantized"),
        (lambda: torch.nested.nested_tensor([TENSOR, TENSOR]), "nested"),
        (torch.nn.UninitializedParameter, "lazy"),
        (lambda: torch.Tensor._make_wrapper_subclass(Wrapper, (2,)), "Wrapper"),
        (tensor_with_freed_storage, "freed"),
        (object, "object"),
        (lambda: {object()}, "object"),
        (lambda: numpy.zeros(1, [("a", object)]), "ndarray"),
        (lambda: numpy.ma.array([1]), "MaskedArray"),
        (lambda: {1.5: TENSOR}, "key"),
        (lambda: {True: TENSOR}, "key"),
        (lambda: "\ud800", "Unicode"),
        (list_that_contains_itself, "contains itself"),
    ],
)
async def test_refused_by_path_before_anything_is_written(path, create_value, cause):
    path.write_bytes(b"old")
    with pytest.raises((TypeError, ValueError), match=rf"'outer\.1\.inner.*{cause}"):
        await aiotensor.save({"outer": [TENSOR, {"inner": create_value()}]}, path)
    assert path.read_bytes() == b"old"
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"metadata": {"step": 1}}, TypeError),
        ({"metadata": {"a": "\ud800"}}, ValueError),
        ({"format": "gguf"}, ValueError),
        ({"overwrite": "no"}, TypeError),
        ({"progress": "yes"}, TypeError),
        ({"client": object()}, TypeError),
        ({"storage_options": {"retries": -1}}, ValueError),
        ({"storage_options": {"no_such_option": 1}}, TypeError),
    ],
)
async def test_wrong_arguments_to_save(path, options, error):
    with pytest.raises(error):
        await aiotensor.save({"a": TENSOR}, path, **options)
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"device": "gpu"}, ValueError),
        ({"device": "cuda:99"}, ValueError),
        ({"device": 1.5}, TypeError),
        ({"dtype": torch.int8}, ValueError),
        ({"dtype": "half precision"}, ValueError),
        ({"dtype": 16}, TypeError),
        ({"verify": "yes"}, ValueError),
        ({"select": 3}, TypeError),
        ({"root": 3}, TypeError),
        ({"flat": "yes"}, TypeError),
    ],
)
async def test_wrong_arguments_to_load(path, options, error):
    await aiotensor.save({"a": TENSOR}, path)
    with pytest.raises(error):
        await aiotensor.load(path, **options)


@pytest.mark.parametrize(
    ("url", "error", "cause"),
    [
        (3, TypeError, "int"),
        (b"model.aiot", TypeError, "bytes"),
        (io.StringIO(), TypeError, "binary"),
        ("", ValueError, "empty"),
        ("http://127.0.0.1:1/model.aiot", ValueError, "only reads"),
    ],
)
async def test_wrong_destinations(url, error, cause):
    with pytest.raises(error, match=cause):
        await aiotensor.save({}, url)
