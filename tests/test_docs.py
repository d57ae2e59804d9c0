"""Each Python example in the README and the manual prints the `text` block that follows it.

After an intended change, update a page with `python -m experiments.manual PAGE`.
"""

import math
import re

import pytest

from experiments import manual

DECIMAL_PATTERN = re.compile(r"-?\d+\.\d+")

# Examples are seeded, but rounding differs between CPUs and XLA optimisation levels, and training
# amplifies the difference. A decimal number must be within either tolerance.
ABSOLUTE_TOLERANCE = 0.04
RELATIVE_TOLERANCE = 0.05


def is_matching_output(actual, expected):
    """Whether the decimals are close, and all other text except whitespace is equal."""
    actual_words = DECIMAL_PATTERN.sub("#", actual).split()
    expected_words = DECIMAL_PATTERN.sub("#", expected).split()
    return actual_words == expected_words and all(
        math.isclose(float(a), float(b), rel_tol=RELATIVE_TOLERANCE, abs_tol=ABSOLUTE_TOLERANCE)
        for a, b in zip(
            DECIMAL_PATTERN.findall(actual), DECIMAL_PATTERN.findall(expected), strict=True
        )
    )


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=() if page.name == "README.md" else pytest.mark.slow)
        for page in manual.list_pages()
    ],
)
def test_examples_print_documented_output(page, tmp_path, monkeypatch):
    missing_modules = manual.find_missing_modules(page)
    if missing_modules:
        pytest.skip(f"{page.name} requires {', '.join(missing_modules)}")
    monkeypatch.chdir(tmp_path)
    for example, actual in manual.run_examples(page):
        expected = example["output"] or ""
        assert is_matching_output(actual, expected), f"Expected:\n{expected}Received:\n{actual}"


@pytest.mark.parametrize(
    ("actual", "is_match"),
    [
        ("rate <=  3.1 nats, accuracy 0.93, 8 modes", True),
        ("rate <= 3.30 nats, accuracy 0.95, 8 modes", False),
        ("rate <= -3.00 nats, accuracy 0.95, 8 modes", False),
        ("rate <= 3.00 nats, accuracy 0.88, 8 modes", False),
        ("rate <= 3.00 nats, accuracy 0.95, 7 modes", False),
        ("rate <= nan nats, accuracy 0.95, 8 modes", False),
        ("rate <= 3.00 bits, accuracy 0.95, 8 modes", False),
        ("", False),
    ],
)
def test_output_comparison_tolerates_only_small_numeric_differences(actual, is_match):
    assert is_matching_output(actual, "rate <= 3.00 nats, accuracy 0.95, 8 modes") == is_match


def test_refresh_replaces_adds_and_removes_output_blocks(tmp_path):
    page = tmp_path / "page.md"
    blocks = [f"```python\n{code}\n```\n" for code in ("n = 2", "print(n)", "print(n + 1)")]
    stale_output = "\n```text\nstale\n```\n"
    page.write_text(f"{blocks[0]}{stale_output}\n{blocks[1]}{stale_output}\n{blocks[2]}")
    manual.refresh_page(page)
    expected = f"{blocks[0]}\n{blocks[1]}\n```text\n2\n```\n\n{blocks[2]}\n```text\n3\n```\n"
    assert page.read_text() == expected
