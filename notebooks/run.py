"""Execute notebooks in one kernel, so that they share imports. `--save` stores their outputs."""

import argparse
import tempfile
import time
from pathlib import Path

import nbclient
import nbformat
from jupyter_client import AsyncKernelManager
from jupyter_core.utils import run_sync

RESET_SOURCE = "import os\nos.chdir({directory!r})\n%reset -f"
"""Isolates a notebook from the working directory and the variables of the previous one."""


def execute_notebook(path: Path, kernel: AsyncKernelManager) -> nbformat.NotebookNode:
    """Return the notebook at `path` with new outputs. Raise if one of its cells raises."""
    notebook = nbformat.read(path, as_version=4)
    client = nbclient.NotebookClient(
        notebook, km=kernel, record_timing=False, extra_arguments=["--log-level=ERROR"]
    )
    with tempfile.TemporaryDirectory() as directory:
        reset_cell = nbformat.v4.new_code_cell(RESET_SOURCE.format(directory=directory))
        notebook.cells.insert(0, reset_cell)
        try:
            client.execute()
        finally:
            if client.kc is not None:
                client.kc.stop_channels()
        notebook.cells.remove(reset_cell)
    return notebook


def save_notebook(notebook: nbformat.NotebookNode, path: Path) -> None:
    """Write `notebook` with execution counts from 1, and without machine-specific stderr."""
    code_cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    for execution_count, cell in enumerate(code_cells, start=1):
        cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
        for node in (cell, *cell.outputs):
            if "execution_count" in node:
                node.execution_count = execution_count
    nbformat.write(notebook, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="+", type=Path)
    parser.add_argument("--save", action="store_true", help="write the outputs into the notebooks")
    arguments = parser.parse_args()
    kernel = AsyncKernelManager()
    try:
        for path in arguments.notebooks:
            start_time = time.perf_counter()
            notebook = execute_notebook(path, kernel)
            print(f"{path}: {time.perf_counter() - start_time:.0f} s", flush=True)
            if arguments.save:
                save_notebook(notebook, path)
    finally:
        if kernel.has_kernel:
            run_sync(kernel.shutdown_kernel)()


if __name__ == "__main__":
    main()
