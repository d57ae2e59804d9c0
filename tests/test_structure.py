"""The API reference is complete. `lint-imports` checks the direction of imports."""

import inspect

import pytest
from helpers import ROOT

import mine_ib


@pytest.mark.parametrize("name", [n for n in mine_ib.__all__ if n != "plots"])
def test_public_name_is_documented_with_its_arguments_and_an_example(name):
    item = getattr(mine_ib, name)
    assert f"::: mine_ib.{name}\n" in (ROOT / "docs/api.md").read_text("utf-8")
    assert ">>> " in item.__doc__
    assert not inspect.isfunction(item) or "Returns:" in item.__doc__
    for argument in inspect.signature(item).parameters.values():
        is_variadic = argument.kind in (argument.VAR_KEYWORD, argument.VAR_POSITIONAL)
        assert is_variadic or f"    {argument.name}: " in item.__doc__, argument.name
