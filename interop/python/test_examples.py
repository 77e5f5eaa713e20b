"""The programs in examples/ run."""

import runpy
from pathlib import Path

import pytest


def test_demo_shows_one_address(capsys):
    pytest.importorskip("torch")
    runpy.run_path(str(Path(__file__).parents[2] / "examples/demo.py"), run_name="__main__")
    addresses = [word for word in capsys.readouterr().out.split() if word.startswith("0x")]
    assert len(addresses) == 4
    assert len(set(addresses)) == 1
