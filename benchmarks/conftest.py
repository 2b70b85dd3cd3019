"""After pytest-benchmark's own tables, prints those that set the libraries side by side."""

import pytest

from benchmarks.results import Results


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    results = Results(run.as_dict(include_data=False) for run in config._benchmarksession.benchmarks if run)
    tables = [
        results.workload_table(results.eager | results.compiled),
        results.layer_table(),
        results.scaling_table(),
    ]
    for table in filter(None, tables):
        terminalreporter.write_line(f"\n{table}")
