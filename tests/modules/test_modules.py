"""Calls that take a module: `load_into`, `empty_weights`, `save`, `verify` and the Burn options."""

import asyncio
import io
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import aiotensor
from tests.modules.zoo import join_lock_waiters
from tests.support.compare import assert_same
from tests.support.forge import saved
from tests.support.samples import flipped

URL = "test://model"


class Net(nn.Module):
    """A module with tied weights, a frozen parameter and a non-persistent buffer."""

    def __init__(self, seed=0, rows=50):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(rows, 8)
        self.linear = nn.Linear(8, 4)
        self.norm = nn.BatchNorm1d(4)
        self.head = nn.Linear(8, rows, bias=False)
        self.head.weight = self.embed.weight
        self.linear.bias.requires_grad_(False)
        self.register_buffer("angles", torch.rand(3), persistent=False)


def assert_same_state(module, expected):
    assert_same(dict(module.state_dict()), dict(expected.state_dict()))


def saved_file(state, **options):
    return io.BytesIO(saved(state, **options))


@pytest.mark.parametrize("atomic", [False, True])
@pytest.mark.parametrize("transform", [None, lambda name, tensor: tensor])
async def test_filling_keeps_memory_dtype_strides_and_gradients(atomic, transform):
    source, module = Net(1, 200_000), Net(2, 200_000)
    module.linear.weight = nn.Parameter(torch.zeros(8, 4, dtype=torch.bfloat16).T)
    originals = [
        (p, p.data_ptr(), p.dtype, p.stride(), p.requires_grad) for p in module.parameters()
    ]
    earlier_loss = (module.norm.weight**2).sum()
    report = await aiotensor.load_into(
        module, saved_file(source), atomic=atomic, transform=transform
    )
    assert report == aiotensor.LoadReport(list(module.state_dict()), [], [])
    for (before, *rest), p in zip(originals, module.parameters(), strict=True):
        assert p is before and rest == [p.data_ptr(), p.dtype, p.stride(), p.requires_grad]
    source.linear.weight.data = source.linear.weight.data.bfloat16()
    assert_same_state(module, source)
    with pytest.raises(RuntimeError, match="inplace operation"):
        earlier_loss.backward()


async def test_channels_last_and_inference_tensors():
    source = nn.Conv2d(300, 400, 3)
    with torch.inference_mode():
        module = nn.Conv2d(300, 400, 3).to(memory_format=torch.channels_last)
    async with aiotensor.Client(max_inflight_bytes=2 << 20) as client:
        await aiotensor.load_into(module, saved_file(source), client=client)
    assert_same_state(module, source)


@pytest.mark.parametrize("atomic", [False, True])
@pytest.mark.parametrize("left_out", [None, "head.weight", "embed.weight"])
async def test_an_empty_module_is_made_real_and_stays_tied(atomic, left_out):
    state = {name: t for name, t in Net(1).state_dict().items() if name != left_out}
    with aiotensor.empty_weights():
        module = Net()
    assert all(p.is_meta for p in module.parameters()) and not module.angles.is_meta
    await aiotensor.load_into(module, saved_file(state, format="safetensors"), atomic=atomic)
    assert_same_state(module, Net(1))
    assert module.head.weight is module.embed.weight and type(module.head.weight) is nn.Parameter
    assert module.linear.weight.requires_grad and not module.linear.bias.requires_grad


async def test_ties_in_the_file_do_not_tie_a_module():
    with aiotensor.empty_weights():
        module = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    file = saved_file(dict.fromkeys(("0.weight", "1.weight"), torch.ones(2, 2)))
    await aiotensor.load_into(module, file, dtype=torch.bfloat16)
    assert module[0].weight.data_ptr() != module[1].weight.data_ptr()
    assert module[1].weight.dtype == torch.bfloat16


async def test_a_non_persistent_meta_buffer_is_missing_unless_it_was_saved():
    for non_persistent in (False, True):
        with torch.device("meta"):
            module = Net()
        report = await aiotensor.load_into(
            module, saved_file(Net(1), non_persistent=non_persistent)
        )
        assert report.missing == ([] if non_persistent else ["angles"])
    assert_same(module.angles, Net(1).angles)


def test_empty_weights_leaves_other_threads_alone():
    with ThreadPoolExecutor(1) as pool, aiotensor.empty_weights():
        assert not pool.submit(nn.Linear, 2, 2).result().weight.is_meta
        shared = nn.Parameter(torch.ones(2))
        pair = nn.ParameterList([shared, shared])
    assert pair[0] is pair[1] and pair[0].is_meta
    assert not nn.Linear(2, 2).weight.is_meta


async def test_every_problem_is_listed_before_anything_is_touched():
    state = Net(1).state_dict()
    state["linear.weights"] = state.pop("linear.weight")
    state["norm.bias"] = torch.ones(5)
    module = Net()
    with pytest.raises(aiotensor.MismatchError) as raised:
        await aiotensor.load_into(module, saved_file(state))
    for problem in ("did you mean 'linear.weights'", "'linear.weights' is not in", "(5,) in the"):
        assert problem in str(raised.value)
    with pytest.raises(aiotensor.MismatchError, match=r"norm\.bias"):
        await aiotensor.load_into(module, saved_file(state), strict=False)
    with pytest.raises(aiotensor.MismatchError, match=r"linear\.weight"):
        await aiotensor.load_into(module, saved_file(Net(1)), transform=lambda _, t: t.t())
    assert_same_state(module, Net())
    del state["norm.bias"]
    report = await aiotensor.load_into(module, saved_file(state), strict=False)
    assert (report.missing, report.unexpected) == (
        ["linear.weight", "norm.bias"],
        ["linear.weights"],
    )


async def test_strict_covers_only_what_is_selected():
    module, state = Net(), Net(1).state_dict()
    report = await aiotensor.load_into(
        module, saved_file({"net": state}), root="net", select="linear.*"
    )
    assert report.loaded == ["linear.weight", "linear.bias"]
    assert_same_state(module.linear, Net(1).linear)
    assert_same_state(module.embed, Net().embed)
    del state["linear.bias"]
    with pytest.raises(aiotensor.MismatchError, match=r"linear\.bias"):
        await aiotensor.load_into(module, saved_file(state), select="linear.*")


@pytest.mark.parametrize("atomic", [False, True])
async def test_a_damaged_last_chunk_reports_which_tensors_changed(store, atomic):
    def build(seed):
        torch.manual_seed(seed)
        return nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(8)))

    receipt = await aiotensor.save(build(1), URL)
    store.objects[URL] = flipped(store.objects[URL], receipt.nbytes - 5000)
    module = build(0)
    async with aiotensor.Client(max_inflight_bytes=2 << 20) as client:
        with pytest.raises(aiotensor.IntegrityError) as raised:
            await aiotensor.load_into(module, URL, atomic=atomic, client=client)
    changed, old, new = raised.value.changed, build(0).state_dict(), build(1).state_dict()
    assert ("is unchanged" if atomic else "changed: '0.weight'") in str(raised.value)
    assert bool(changed) != atomic
    assert_same(dict(module.state_dict()), {n: (new if n in changed else old)[n] for n in old})


@pytest.mark.parametrize("make_lock", [asyncio.Lock, threading.Lock])
async def test_a_commit_waits_for_the_lock(make_lock):
    module, lock, fetched = Net(), make_lock(), asyncio.Event()
    if make_lock is asyncio.Lock:
        await lock.acquire()
    else:
        lock.acquire()
    options = {"atomic": True, "lock": lock, "progress": lambda done, _: done and fetched.set()}
    loading = asyncio.create_task(aiotensor.load_into(module, saved_file(Net(1)), **options))
    await fetched.wait()
    await asyncio.sleep(0.1)
    assert_same_state(module, Net())
    lock.release()
    await loading
    assert_same_state(module, Net(1))


class WithExtraState(nn.Linear):
    extra = None

    def get_extra_state(self):
        return {"scale": torch.tensor(2.0), "mode": "fast"}

    def set_extra_state(self, state):
        self.extra = state


async def test_a_commit_that_has_begun_finishes():
    module, begun, cancelled = WithExtraState(2, 2), threading.Event(), threading.Event()
    module.set_extra_state = lambda state: (begun.set(), cancelled.wait())
    finished = []
    module.register_load_state_dict_post_hook(lambda _, keys: finished.append(keys.missing_keys))
    file = saved_file(WithExtraState(2, 2))
    task = asyncio.create_task(aiotensor.load_into(module, file, atomic=True, lock=asyncio.Lock()))
    await asyncio.to_thread(begun.wait)
    task.cancel()
    await asyncio.sleep(0.05)
    cancelled.set()
    await asyncio.wait([task])
    assert finished == [[]]


async def test_extra_state_is_honoured():
    module = nn.Sequential(
        WithExtraState(2, 2), nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
    )
    file = saved_file(module)
    report = await aiotensor.load_into(module, file)
    assert "0._extra_state" in report.loaded
    assert_same(module[0].extra, module[0].get_extra_state())


async def test_comparing_a_module():
    module, file = Net(), saved_file(Net())
    assert (await aiotensor.verify(file, module=module)).checked == list(module.state_dict())
    module.linear.bias[0] += 1
    with pytest.raises(
        aiotensor.MismatchError, match=r"module:\n  'linear.bias' has other values$"
    ):
        await aiotensor.verify(file, module=module)


async def test_burns_conventions():
    source, module = Net(1), Net()
    source.head, module.head = nn.LayerNorm(4), nn.LayerNorm(4)
    file = saved_file(source, **aiotensor.to_burn(source))
    burn = await aiotensor.load(file)
    assert_same(burn["linear.weight"], source.linear.weight.detach().T)
    assert_same(burn["embed.weight"], source.embed.weight.detach())
    assert {"norm.gamma", "norm.beta", "head.gamma"} < burn.keys()
    assert "norm.num_batches_tracked" not in burn
    await aiotensor.load_into(module, file, **aiotensor.from_burn(module))
    assert_same_state(module, source)


async def test_what_is_missing_after_a_select_and_a_rename():
    module = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    state = {f"x.{name}": tensor for name, tensor in module.state_dict().items()}
    options = {"select": "x.0.*", "rename": lambda name: name[2:]}
    assert (await aiotensor.load_into(module, saved_file(state), **options)).missing == []
    del state["x.0.bias"]
    with pytest.raises(aiotensor.MismatchError, match=r"'0\.bias' is missing"):
        await aiotensor.load_into(module, saved_file(state), **options)


async def test_extra_state_is_renamed_like_the_rest():
    module = nn.Sequential(WithExtraState(2, 2))
    file = saved_file(module, rename=lambda name: f"net.{name}")
    await aiotensor.load_into(module, file, rename=lambda name: name.removeprefix("net."))
    assert module[0].extra["mode"] == "fast"
    with pytest.raises(aiotensor.MismatchError, match="'_extra_state' is not in the module"):
        await aiotensor.load_into(nn.Linear(2, 2), saved_file(WithExtraState(2, 2)))


async def test_a_load_cancelled_while_it_waits_for_the_lock_commits_nothing():
    module, lock = Net(), threading.Lock()
    with lock, pytest.raises(TimeoutError):
        await asyncio.wait_for(
            aiotensor.load_into(module, saved_file(Net(1)), atomic=True, lock=lock), 0.3
        )
    join_lock_waiters()
    assert_same_state(module, Net())


async def test_autograd_notices_the_writes_of_a_failed_load():
    def fail_after_the_weight(name, tensor):
        if name != "weight":
            raise ZeroDivisionError
        return tensor

    module = nn.Linear(2, 2)
    earlier_loss = (module.weight**2).sum()
    with pytest.raises(ZeroDivisionError):
        await aiotensor.load_into(module, saved_file(module), transform=fail_after_the_weight)
    with pytest.raises(RuntimeError, match="inplace operation"):
        earlier_loss.backward()


async def test_a_transform_on_save_keeps_the_originals_unchanged_and_the_results_tied():
    tied = torch.ones(2)
    loaded = await aiotensor.load(
        saved_file({"a": tied, "b": tied}, transform=lambda _, t: t.mul_(2))
    )
    assert (tied.tolist(), loaded["a"].tolist()) == ([1, 1], [2, 2]) and loaded["a"] is loaded["b"]
