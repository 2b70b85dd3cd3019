"""`no_grad` as a block and as a decorator."""

import asyncio
import contextlib
import inspect

import pytest

import nbtensor as nbt


def tracks():
    return (nbt.ones(1, requires_grad=True) * 2).requires_grad


def test_a_decorated_generator_is_untracked_and_its_driver_is_not():
    seen = []

    @nbt.no_grad()
    def steps():
        try:
            sent = yield tracks()
            yield sent, tracks()
        except KeyError:
            yield tracks()
        finally:
            seen.append(tracks())
        return "end"

    assert inspect.isgeneratorfunction(steps)
    first, second = steps(), steps()
    assert (next(first), tracks(), first.send(5), first.throw(KeyError())) == (False, True, (5, False), False)
    with pytest.raises(StopIteration, match="end"):
        next(first)
    next(second)
    second.close()
    assert seen == [False, False] and tracks()


def test_a_decorated_coroutine_is_untracked_and_other_tasks_are_not():
    @nbt.no_grad()
    async def evaluate():
        await asyncio.sleep(0)
        return tracks()

    @nbt.no_grad()
    async def stream():
        for _ in range(2):
            await asyncio.sleep(0)
            yield tracks()

    async def train():
        return [(untracked, tracks()) async for untracked in stream()]

    async def main():
        return await asyncio.gather(evaluate(), train())

    assert asyncio.run(main()) == [False, [(False, True), (False, True)]]


def test_it_nests_passes_errors_on_and_works_with_an_exit_stack():
    block = nbt.no_grad()
    with pytest.raises(KeyError), block as entered, block:
        assert entered is None and not tracks()
        raise KeyError
    with contextlib.ExitStack() as stack:
        stack.enter_context(block)
        assert not tracks()
    block.__enter__()
    assert not tracks()
    block.__exit__(None, None, None)
    assert tracks() and not block(tracks)()
