"""Run the Python examples of the README and the manual, and update their outputs and plots.

The examples of a page share one namespace. The `text` block after an example is its output, and an
image under `images/` after that is its plot.
"""

import argparse
import contextlib
import importlib.util
import io
import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import keras
import matplotlib.pyplot as plt

from experiments.common import ROOT

EXAMPLE_PATTERN = re.compile(
    r"(?P<block>```python\n(?P<code>(?s:.*?))```\n)"
    r"(?:\n```text\n(?P<output>(?s:.*?))```\n)?"
    r"(?P<image>\n!\[.*\]\((?P<image_path>images/.*)\)\n)?"
)


def list_pages() -> list[Path]:
    """Return the README and the pages of the manual that contain a Python example."""
    pages = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    return [page for page in pages if EXAMPLE_PATTERN.search(page.read_text("utf-8"))]


def find_missing_modules(page: Path) -> list[str]:
    """Return the modules in the page's `<!-- requires MODULE -->` lines that are not installed."""
    modules = re.findall(r"<!-- requires (\w+) -->", page.read_text("utf-8"))
    return [module for module in modules if importlib.util.find_spec(module) is None]


def run_examples(page: Path) -> Iterator[tuple[re.Match[str], str]]:
    """Yield each match of `EXAMPLE_PATTERN` and its stdout, while its figure is still open."""
    namespace = {"__name__": "example"}
    keras.utils.set_random_seed(0)
    for example in EXAMPLE_PATTERN.finditer(page.read_text("utf-8")):
        with contextlib.redirect_stdout(io.StringIO()) as stdout:
            exec(compile(example["code"], page.name, "exec"), namespace)
        yield example, stdout.getvalue()
        plt.close("all")


def refresh_page(page: Path) -> None:
    """Rewrite the output blocks and image files of `page`, which must be an absolute path."""
    replacements = []
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for example, output in run_examples(page):
            if example["image_path"]:
                plt.savefig(page.parent / example["image_path"], dpi=100)
            output_block = f"\n```text\n{output}```\n" if output else ""
            replacements.append(example["block"] + output_block + (example["image"] or ""))
    text = EXAMPLE_PATTERN.sub(lambda _: replacements.pop(0), page.read_text("utf-8"))
    page.write_text(text, "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pages", nargs="*", type=Path, help="Markdown files (default: all)")
    for page in parser.parse_args().pages or list_pages():
        missing_modules = find_missing_modules(page)
        if missing_modules:
            print(f"{page.name}: skipped, because it requires {', '.join(missing_modules)}")
            continue
        start_time = time.process_time()
        refresh_page(page.resolve())
        print(f"{page.name}: {time.process_time() - start_time:.0f} CPU s", flush=True)


if __name__ == "__main__":
    main()
