"""What users see of the public names: docstrings, examples that run, and module names."""

import ast
import inspect
import pickle
import pydoc
import re
import subprocess
import sys
import textwrap
import traceback

import pytest
import torch

import aiotensor
from aiotensor import sync
from aiotensor.api.docstrings import with_option_docs
from aiotensor.integrations import huggingface
from aiotensor.sync import huggingface as sync_huggingface

PUBLIC_MODULES = [
    aiotensor,
    aiotensor.distributed,
    sync,
    sync.distributed,
    huggingface,
    sync_huggingface,
]
# Calls return these objects. Users never construct them, so their constructors are private.
HANDLES = ("Checkpoint", "PendingSave", "Writer")
STORAGE_CLASSES = {"aiotensor.distributed.StorageReader", "aiotensor.distributed.StorageWriter"}


def exported():
    """Return `{public name: class or function}` for all public modules."""
    return {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in PUBLIC_MODULES
        for name in module.__all__
        if callable(getattr(module, name))
    }


def is_function(value):
    return inspect.isfunction(value) or inspect.iscoroutinefunction(value)


def with_members(objects):
    """Add the public methods and properties that aiotensor defines on the classes."""
    found = dict(objects)
    for class_name, cls in objects.items():
        # The methods of the storage classes implement torch's interface, and only torch calls them.
        if not inspect.isclass(cls) or class_name in STORAGE_CLASSES:
            continue
        for base in reversed(cls.__mro__):
            if base.__module__.startswith("aiotensor"):
                for name, member in vars(base).items():
                    is_code = is_function(member) or isinstance(member, property)
                    if is_code and not name.startswith("_"):
                        found[f"{class_name}.{name}"] = member
    return found


def parameters_of(value):
    if inspect.isclass(value):
        if value.__name__ in HANDLES:
            return []
        if hasattr(value, "__struct_fields__"):
            return list(value.__struct_fields__)
        if "__init__" not in vars(value) and issubclass(value, aiotensor.AiotensorError):
            return []  # the base class documents the constructor
        value = value.__init__
    if not is_function(value):  # a property, or a built-in constructor
        return []
    return [
        name
        for name, parameter in inspect.signature(value).parameters.items()
        if name != "self"
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]


def example_of(value):
    """Return the code under "Example:", which is empty if the docstring has none."""
    section = inspect.cleandoc(value.__doc__ or "").partition("\nExample:\n")[2]
    return textwrap.dedent(section)


EXPORTED = exported()
DOCUMENTED = with_members(EXPORTED)
CALLS = {
    name: value
    for name, value in DOCUMENTED.items()
    if is_function(value)
    and inspect.unwrap(value)
    .__globals__["__name__"]
    .startswith(("aiotensor.api.", "aiotensor.distributed.", "aiotensor.integrations."))
    and parameters_of(value)
}
WITH_EXAMPLES = CALLS | {
    "aiotensor": aiotensor,
    "aiotensor.Client": aiotensor.Client,
    "aiotensor.empty_weights": aiotensor.empty_weights,
    "aiotensor.sync": sync,
    "aiotensor.sync.Client": sync.Client,
}


@pytest.mark.parametrize("name", DOCUMENTED)
def test_every_parameter_appears_in_the_docstring(name):
    docstring = DOCUMENTED[name].__doc__
    assert docstring
    words = set(re.findall(r"\w+", docstring))
    assert [word for word in parameters_of(DOCUMENTED[name]) if word not in words] == []


@pytest.mark.parametrize("name", [*CALLS, "aiotensor.Client", "aiotensor.sync.Client"])
def test_the_args_section_matches_the_signature(name):
    docstring = inspect.cleandoc(DOCUMENTED[name].__doc__)
    section = docstring.partition("\nArgs:\n")[2].partition("\n\n")[0]
    assert re.findall(r"^    (\w+):", section, re.MULTILINE) == parameters_of(DOCUMENTED[name])


@pytest.fixture
def process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("name", WITH_EXAMPLES)
async def test_the_example_runs(name, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    if ".distributed." in name:
        request.getfixturevalue("process_group")
    example = example_of(WITH_EXAMPLES[name])
    assert example
    # The example of a blocking call must compile without `await`.
    flags = 0 if name.startswith("aiotensor.sync") else ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    result = eval(compile(example, name, "exec", flags), {"aiotensor": aiotensor, "torch": torch})
    if inspect.iscoroutine(result):
        await result


def test_shared_descriptions_fill_the_gaps_in_signature_order():
    @with_option_docs
    def read(url, extra, key=None):
        """Summary.

        Args:
            extra: Described here,
                on two lines.
            url: Overridden.

        Returns:
            Nothing.
        """

    @with_option_docs
    class Write:
        """Summary.

        Example:
            pass
        """

        def __init__(self, key=None, overwrite=True): ...

    assert read.__doc__.startswith(
        "Summary.\n\nArgs:\n    url: Overridden.\n    extra: Described here,\n"
        "        on two lines.\n    key: The key of an encrypted checkpoint"
    )
    assert read.__doc__.endswith(".\n\nReturns:\n    Nothing.")
    assert Write.__doc__.startswith("Summary.\n\nArgs:\n    key: Encrypt the checkpoint")
    assert Write.__doc__.endswith(".\n\nExample:\n    pass")


def test_help_shows_the_aliases_and_says_what_blocks():
    text = pydoc.render_doc(aiotensor.load, renderer=pydoc.plaintext)
    assert "select: 'Select'" in text or "select: Select" in text
    for name, value in CALLS.items():
        is_twin = name.startswith("aiotensor.sync.")
        assert ("blocks the calling thread" in value.__doc__) == is_twin, name


def test_the_package_works_without_docstrings(path):
    script = """
        import sys, aiotensor

        with aiotensor.sync.open(sys.argv[1]) as checkpoint:
            print(aiotensor.load.__doc__, aiotensor.sync.load.__doc__, checkpoint.format)
    """
    sync.save({}, path)
    command = [sys.executable, "-OO", "-c", textwrap.dedent(script), path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.stdout.split() == ["None", "None", "aiot"], result.stderr


@pytest.mark.parametrize("name", EXPORTED)
def test_public_objects_name_their_public_module(name):
    value = EXPORTED[name]
    expected = name.replace("aiotensor.sync.empty_weights", "aiotensor.empty_weights")
    assert f"{value.__module__}.{value.__qualname__}" == expected
    assert pickle.loads(pickle.dumps(value)) is value


async def test_pickles_and_tracebacks_name_no_private_module(path):
    with pytest.raises(aiotensor.NotFoundError) as caught:
        await aiotensor.load(path)
    error = caught.value
    receipt = await aiotensor.save({"w": torch.ones(2)}, path)
    info = aiotensor.TensorInfo("float32", (2,), 8)
    for value in (receipt, info, error):
        assert b"aiotensor." not in pickle.dumps(value)
    assert pickle.loads(pickle.dumps((receipt, info))) == (receipt, info)
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), copy.url) == (type(error), str(error), error.url)
    assert traceback.format_exception_only(error)[0].startswith("aiotensor.NotFoundError: ")
