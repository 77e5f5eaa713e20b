"""The Python blocks of the README and the docs run, each on its own."""

import re

import pytest
from frameworks import TARGETS, is_installed, usable
from support import ROOT

import dlbridge

BLOCKS = [
    pytest.param(block, id=f"{page.name}-{number}")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, block in enumerate(
        re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)
    )
]


@pytest.mark.parametrize("block", BLOCKS)
def test_block_runs(block):
    imported = set(re.findall(r"^(?:import|from) (\w+)", block, re.M))
    absent = {target.name for target in TARGETS} - {target.name for target in usable(TARGETS)}
    needed = {name for name in absent if f'"{name}"' in block}
    if missing := needed | {name for name in imported if not is_installed(name)}:
        pytest.skip(f"needs {', '.join(sorted(missing))}")
    for wanted, request in ('"cuda', {"device": "cuda"}), ("pinned=True", {"pinned": True}):
        if wanted in block:
            try:
                dlbridge.empty(1, **request)
            except (BufferError, RuntimeError) as error:
                pytest.skip(f"needs a GPU: {error}")
    exec(compile(block, "<docs>", "exec"), {"__name__": "__main__"})
