"""The message that a long compile is under way."""

import io
import os
import sys
import threading
from types import SimpleNamespace

import pytest
from tqdm import tqdm

from nbtensor._runtime import progress
from tests.checks import run_python


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.flushed = threading.Event()

    def isatty(self):
        return True

    def flush(self):
        if progress.MESSAGE in self.getvalue():
            self.flushed.set()


@pytest.fixture
def watched(monkeypatch):
    """A function that makes its argument the user's stderr. pytest sets its own as each test starts."""

    def watch(stream, delay=0.0):
        for name in ("PYTEST_VERSION", "PYTEST_CURRENT_TEST", "NBTENSOR_PROGRESS"):
            monkeypatch.delenv(name, raising=False)
        for name, value in {"_silent": False, "_waited": 0.0, "DELAY": delay}.items():
            monkeypatch.setattr(progress, name, value)
        monkeypatch.setattr(sys, "stderr", stream)
        return stream

    return watch


@pytest.mark.parametrize("in_notebook", [False, True])
def test_it_comes_once_during_the_wait_and_leaves_no_thread(watched, capsys, in_notebook):
    notebook = type("OutStream", (Terminal,), {"__module__": "ipykernel.iostream", "isatty": lambda _: False})
    stream, threads = watched(notebook() if in_notebook else Terminal()), threading.active_count()
    for _ in range(2):
        with progress.reported(), progress.reported():
            assert stream.flushed.wait(60)
    assert (stream.getvalue(), capsys.readouterr().out) == (progress.MESSAGE + "\n", "")
    assert threading.active_count() <= threads


def test_compiles_add_up_unless_they_are_far_apart(watched, monkeypatch):
    stream, now = watched(Terminal(), delay=1000), [1e9]
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: now[0]))
    for gap in (5, 5, 5, 0):
        now[0] += gap
        with progress.reported():
            now[0] += 600
    assert not stream.getvalue()
    with progress.reported():
        assert stream.flushed.wait(60)


def test_it_gets_a_line_of_its_own_above_a_bar_whose_lock_is_held(watched):
    stream = watched(Terminal())
    with tqdm(total=2, file=stream), tqdm.get_lock(), progress.reported():
        assert stream.flushed.wait(60)
    assert f"\r{progress.MESSAGE}\n" in stream.getvalue()


def test_an_interrupt_stops_the_timer(watched):
    watched(Terminal(), delay=1000)
    with pytest.raises(KeyboardInterrupt), progress.reported():
        (timer,) = (
            thread for thread in threading.enumerate() if getattr(thread, "function", 0) is progress._announce
        )
        raise KeyboardInterrupt
    assert not timer.is_alive() and not progress._timing.locked()


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setenv("NBTENSOR_PROGRESS", "0"),
        lambda patch: patch.setenv("PYTEST_VERSION", "8"),
        lambda patch: patch.setattr(sys, "stdout", type("_SpoofOut", (), {"__module__": "doctest"})()),
        lambda patch: patch.setattr(sys, "stderr", io.StringIO()),
        lambda patch: patch.setattr(sys, "stderr", None),
        lambda patch: patch.setitem(sys.modules, "multiprocessing", SimpleNamespace(parent_process=object)),
    ],
    ids=["turned off", "pytest", "doctest", "pipe", "no stderr", "worker"],
)
def test_it_is_not_written_where_nobody_is_watching(watched, change):
    watched(Terminal())
    assert progress._is_watched()
    with pytest.MonkeyPatch.context() as patch:
        change(patch)
        assert not progress._is_watched()


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal and fork")
def test_a_real_compile_tells_a_terminal_but_not_from_a_forked_child(tmp_path):
    code = """
        import os
        from nbtensor._runtime import progress

        del os.environ["PYTEST_VERSION"], os.environ["PYTEST_CURRENT_TEST"]
        screen, terminal = os.openpty()
        os.dup2(terminal, 2)
        progress.DELAY = 0
        if not os.fork():
            nbt.fuse(lambda x: x * x + 1)(nbt.ones(100))
            os._exit(0)
        os.wait()
        nbt.fuse(lambda x: nbt.exp(x) + 1)(nbt.ones(100))
        os.write(2, b"end")
        text = b""
        while not text.endswith(b"end"):
            text += os.read(screen, 1000)
        print(text.decode().count(progress.MESSAGE))
    """
    environment = {"NBTENSOR_CACHE_DIR": tmp_path, "NBTENSOR_PROGRESS": 1, "PYTEST_VERSION": 8}
    assert run_python(code, **environment) == "1"
