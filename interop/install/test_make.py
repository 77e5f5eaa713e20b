"""The Makefile, through dry runs and stand-in suites, and its search for Pythons."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FRAGMENTS = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("mk/*.mk"))


@pytest.fixture
def make(tmp_path):
    """Runs make with nothing built, and with none of the settings of the make that runs this."""

    def run(*arguments, succeeds=True):
        folders = [f"VENVS={tmp_path}/venvs", f"CARGO_TARGET_DIR={tmp_path}/target"]
        environment = {name: os.environ[name] for name in {"PATH", "HOME"} & set(os.environ)}
        result = subprocess.run(
            ["make", *folders, *arguments],
            cwd=ROOT,
            env=environment,
            capture_output=True,
            text=True,
        )
        assert (result.returncode == 0) == succeeds, result.stdout + result.stderr
        return result.stdout.splitlines()

    return run


def suites(make):
    (line,) = make("--eval", "show: ; @echo $(SUITES) $(MORE_SUITES)", "show")
    return line.split()


def test_help_names_every_suite_once_and_builds_nothing(make, tmp_path):
    listed = [line.split()[0] for line in make("help")]
    names = {suite.removeprefix("skip-").partition("@")[0] for suite in suites(make)}
    assert names | {"demo", "check", "test", "test-all", "dist", "bench"} <= set(listed)
    assert len(listed) == len(set(listed))
    assert not list(tmp_path.iterdir())


def test_the_order_of_the_fragments_does_not_matter(make):
    def prerequisites(fragments):
        rules = make("--print-data-base", f"FRAGMENTS={' '.join(fragments)}", "--eval=no:", "no")
        words = [line.split() for line in rules if line and line[0] not in "#\t"]
        return {rule[0]: set(rule[1:]) for rule in words if rule and rule[0].endswith(":")}

    forwards = prerequisites(FRAGMENTS)
    assert any("libcuda" in name for name in forwards["test-kernels-sim:"])
    assert forwards == prerequisites(FRAGMENTS[::-1])


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["test"], ["quick"]),
        (["test", "CI=true"], ["quick", "slow"]),
        (["test-all"], ["quick", "slow"]),
        (["test-all", "CI=true", "--jobs=2"], ["quick", "slow"]),
    ],
)
def test_which_suites_run(make, tmp_path, arguments, expected):
    fragment = tmp_path / "stand-ins.mk"
    fragment.write_text("ready: ; @:\nquick slow: ; @echo $@\n")
    settings = [f"FRAGMENTS={fragment}", "INSTALLED=ready", "SUITES=quick", "MORE_SUITES=slow"]
    assert make("--silent", "ENVIRONMENTS=", *settings, *arguments) == expected


@pytest.mark.parametrize("ci", ["false", "true"])
@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["skip-test-c@cmake"], "test-c, because this machine has no cmake"),
        (["test-mxnet", "PYTHONS_mxnet=2.0"], "test-mxnet, because it needs one of these Pythons"),
    ],
)
def test_a_skipped_suite_says_why_and_fails_under_ci(make, ci, arguments, reason):
    (line,) = make(*arguments, "ENVIRONMENTS=mxnet", f"CI={ci}", succeeds=ci != "true")
    assert line.startswith(f"SKIPPED {reason}")


def test_a_python_is_known_by_what_it_is_and_not_by_its_name(tmp_path):
    plain = "{}.{}".format(*sys.version_info)
    real, other = plain, f"{plain}t"
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        real, other = other, real
    for version in real, other:
        (tmp_path / f"python{version}").symlink_to(os.path.realpath(sys.executable))

    def find(*versions):
        command = [shutil.which("sh"), ROOT / "scripts/find-python", tmp_path / "none", *versions]
        environment = {"PATH": str(tmp_path), "PYENV_ROOT": str(tmp_path)}
        return subprocess.check_output(command, env=environment, text=True).split()

    assert find(other) == []
    assert find(other, real) == [real, os.path.realpath(sys.executable)]
