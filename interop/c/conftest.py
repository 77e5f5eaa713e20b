import pytest
from installed import ROOT, Installed, run


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    """Staged and then moved into place, as a package manager does it."""
    folder = tmp_path_factory.mktemp("install")
    prefix, stage = folder / "a prefix", folder / "stage"
    run("make", "-C", ROOT, "install", f"PREFIX={prefix}", f"DESTDIR={stage}", MAKEFLAGS="")
    (stage / prefix.relative_to("/")).rename(prefix)
    return Installed(prefix)
