"""After pytest-benchmark's own tables, those that set the libraries side by side."""

import pytest

from benchmarks.report import Results


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    runs = [run.as_dict(include_data=False) for run in config._benchmarksession.benchmarks if run]
    results = Results(runs)
    for table in filter(None, [results.workloads(), results.scaling()]):
        terminalreporter.write_line(f"\n{table}")
