"""Every line of a `console` block in the README and the manual runs, in order, page by page."""

import contextlib
import re
import shlex
import sys

import pytest
from helpers import ROOT

from mine_ib_cli import main

INSTALL_LINE = "python3.14 -m venv .venv && . .venv/bin/activate && pip install ."
"""Not run here: .ci/wheel builds the package, installs it in a new environment and runs it."""

DOCUMENTED_SCHEDULER = "tcp://127.0.0.1:8786"


def read_console_lines(page):
    blocks = re.findall(r"```console\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    return [line for block in blocks for line in block.splitlines() if line.strip()]


@contextlib.contextmanager
def start_local_scheduler():
    """Yield the address of a Dask scheduler on a free loopback port, with one worker."""
    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(
        n_workers=1,
        threads_per_worker=1,
        processes=False,
        protocol="tcp://",
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
    ) as cluster:
        yield cluster.scheduler_address


def run_console_line(line):
    words = shlex.split(line, comments=True)
    if words == shlex.split(INSTALL_LINE):
        return
    match words:
        case ["python", "-c", code]:
            exec(code, {"__name__": "__main__"})
        case ["mine-ib", *arguments]:
            with contextlib.ExitStack() as stack:
                if "--scheduler" in arguments:
                    index = arguments.index("--scheduler") + 1
                    assert arguments[index] == DOCUMENTED_SCHEDULER
                    arguments[index] = stack.enter_context(start_local_scheduler())
                assert main(arguments) == 0, line
        case _:
            pytest.fail(f"Unknown console line: {line!r}. Add a case to run_console_line.")


PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if read_console_lines(page)
]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_console_lines_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for line in read_console_lines(page):
        print(f"$ {line}", file=sys.stderr)
        run_console_line(line)


def test_unknown_console_line_fails():
    with pytest.raises(pytest.fail.Exception, match="Unknown console line"):
        run_console_line("pip install something-else")
