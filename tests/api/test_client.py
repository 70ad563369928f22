"""`Client`: options by prefix, its pool of drivers, closing, and errors that name URLs."""

import asyncio
import pickle

import pytest

import aiotensor


async def test_storage_options_reach_only_their_prefix(store):
    by_prefix = {"test://a": {"token": "a"}, "test://a/private/": {"token": "private"}}
    async with aiotensor.Client(storage_options=by_prefix) as client:
        for url in ("test://a/x", "test://a/private/x", "test://a.evil/x", "test://a/y"):
            await aiotensor.save({}, url, client=client)
        await aiotensor.load("test://a/x", client=client, storage_options={"retries": 0, "z": 1})
    assert store.options == [{"token": "a"}, {"token": "private"}, {}, {"token": "a", "z": 1}]
    assert store.closed == 4


def test_options_that_are_not_keyed_by_prefix_are_refused():
    with pytest.raises(ValueError, match="URL prefix"):
        aiotensor.Client(storage_options={"headers": {"Authorization": "secret"}})


async def test_drivers_for_short_lived_options_do_not_pile_up(store):
    headers = {}
    async with aiotensor.Client() as client:
        for headers["token"] in range(40):
            await aiotensor.save({}, "test://x", client=client, storage_options={"h": headers})
        assert len(store.options) == 40
        assert store.closed >= 20
    assert store.closed == 40


async def test_closing_lets_running_calls_finish(store):
    await aiotensor.save([1], "test://x")
    async with aiotensor.Client() as client:
        running = asyncio.create_task(aiotensor.load("test://x", client=client))
        await asyncio.sleep(0)
    with pytest.raises(ValueError, match="closed"):
        await aiotensor.load("test://x", client=client)
    assert await running == [1]


async def test_a_client_has_one_loop(store):
    async with aiotensor.Client() as client:
        with pytest.raises(ValueError, match="another event loop"):
            await asyncio.to_thread(asyncio.run, aiotensor.load("test://x", client=client))


async def test_errors_name_the_url_without_secrets_and_survive_pickling(store):
    with pytest.raises(aiotensor.NotFoundError) as caught:
        await aiotensor.load("test://me:secret@host/x?token=secret")
    assert str(caught.value) == "test://host/x: nothing at test://host/x"
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize("scheme", ["", "a b", "s3://"])
def test_a_bad_scheme_is_refused(scheme):
    with pytest.raises(ValueError, match="scheme"):
        aiotensor.register_driver(scheme, dict)
