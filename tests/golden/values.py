"""The content of v1_values.aiot, which has every node of the feature "values"."""

import argparse
import pathlib
import types
from collections import Counter, deque

import numpy
import torch


def checkpoint():
    return {
        "milestones": Counter([3, 3, 7.5, ("a", None)]),
        "args": argparse.Namespace(mean=torch.tensor([0.5, 2]), out=pathlib.PurePosixPath("/a/b")),
        "sets": [{"b", "a", 1}, frozenset([torch.int8])],
        "python": [1 - 2j, bytearray(b"\xff"), range(1, 9, 2), deque([1], 5)],
        "simple": types.SimpleNamespace(lr=0.1),
        "torch": [torch.bfloat16, torch.device("cuda:1"), torch.Size([2, 3]), torch.sparse_coo],
        "qscheme": torch.per_tensor_affine,
        "numpy": [
            numpy.array([["é", "text"]]),
            numpy.array(["é"], "T"),
            numpy.array([1, "a"], object),
            numpy.ones(1, [("id", "<i2"), ("box", "<f4", (2,))]),
            numpy.datetime64("2020-02-29"),
            numpy.str_("é"),
            numpy.dtype("<f4"),
        ],
    }
