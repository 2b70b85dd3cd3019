"""A pytest plugin that writes down each result as it arrives, so a run that is killed can be reported."""

import collections
import json
from pathlib import Path
from typing import Any

import pytest

# One fault on a GPU can fail every later test, so the summary is capped.
MAX_MESSAGES = 20
MAX_TESTS = 3  # listed for each message
MESSAGE_LENGTH = 200


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--journal", type=Path, help="the file to append results to")


def pytest_configure(config: pytest.Config) -> None:
    if config.option.journal and not hasattr(config, "workerinput"):
        config.pluginmanager.register(Journal(config.option.journal))


class Journal:
    """Appends lines of JSON to a file. Each has a state, the tests that have reached it, and a message."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def write(self, state: str, tests: list[str], message: str = "") -> None:
        with self.path.open("a") as file:
            print(json.dumps([state, tests, " ".join(message.split())[:MESSAGE_LENGTH]]), file=file)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.write("not started", [item.nodeid for item in session.items])

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self.write("not started", list(ids))

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.write("unfinished", [nodeid])

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.write("failed", [report.nodeid], report.longreprtext.splitlines()[-1])

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self.write(report.outcome, [report.nodeid], _message(report.longrepr))


def _message(cause: Any) -> str:
    if isinstance(cause, tuple):  # a skip's file, line and reason
        return cause[-1]
    return getattr(getattr(cause, "reprcrash", None), "message", str(cause or ""))


def summary(path: Path) -> str:
    """List the tests that did not pass, grouped by message, and then count the tests in each state."""
    latest: dict[str, tuple[str, str]] = {}
    for line in path.read_text().split("\n")[:-1]:  # the last is empty, or was cut short
        state, tests, message = json.loads(line)
        latest |= dict.fromkeys(tests, (state, message))
    groups = collections.defaultdict(list)
    for test, result in latest.items():
        groups[result].append(test)
    lines = []
    for state in ("skipped", "failed", "unfinished"):
        messages = [message for reached, message in groups if reached == state]
        for message in messages[:MAX_MESSAGES]:
            tests = groups[state, message]
            lines += [f"{len(tests)} {state}: {message}".rstrip(), *(f"    {t}" for t in tests[:MAX_TESTS])]
        if len(messages) > MAX_MESSAGES:
            lines.append(f"Others {state} with {len(messages) - MAX_MESSAGES} more messages.")
    counts = collections.Counter(state for state, _ in latest.values())
    total = ", ".join(f"{count} {state}" for state, count in sorted(counts.items()))
    return "\n".join([*lines, total or "No test was collected."])
