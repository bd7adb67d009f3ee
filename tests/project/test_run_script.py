"""Which Python and which torch ./run picks, among stand-in commands."""

import shutil
import subprocess
from pathlib import Path

import pytest

PYTHON = """#!/bin/sh
if [ "$1" = -c ]; then echo "{facts}"; exit; fi
for folder; do :; done
mkdir -p "$folder/bin"
cp "$0" "$folder/bin/python"
printf '#!/bin/sh\\necho "{facts} $3"\\n' >"$folder/bin/pip"
printf '#!/bin/sh\\n' >"$folder/bin/mps-ops"
chmod +x "$folder"/bin/*
"""


@pytest.fixture
def run(tmp_path):
    """Runs the demo on a system that has these interpreters, and no others."""
    commands = tmp_path / "commands"
    commands.mkdir()
    for name in "bash cat chmod cksum cp cut dirname ls mkdir sed".split():
        (commands / name).symlink_to(shutil.which(name))
    (tmp_path / "csrc").mkdir()
    for name in "pyproject.toml", "setup.py", "csrc/module.cpp":
        (tmp_path / name).touch()
    shutil.copy(Path(__file__).parents[2] / "run", tmp_path)

    def write(path, text):
        path.write_text(text)
        path.chmod(0o755)

    def start(macos, pythons, machine="arm64", old_venv=None, **environment):
        system = "Darwin" if macos else "Linux"
        write(commands / "uname", f"#!/bin/sh\necho {system}")
        write(commands / "sw_vers", f"#!/bin/sh\necho {macos}")
        for name, version in pythons.items():
            write(commands / name, PYTHON.format(facts=f"{version}.1 {system} {machine}"))
        if old_venv:
            write(tmp_path / "old", PYTHON.format(facts=f"{old_venv}.1 {system} {machine}"))
            subprocess.run([tmp_path / "old", tmp_path / environment.get("VENV", ".venv")])
        environment["PATH"] = str(commands)
        return subprocess.run(
            [tmp_path / "run", "demo"], env=environment, capture_output=True, text=True
        )

    return start


def installed(finished):
    assert finished.returncode == 0, finished.stderr
    python, *_, torch = finished.stdout.split()
    return python.removesuffix(".1"), torch.removeprefix("torch==")


@pytest.mark.parametrize(
    ("macos", "pythons", "expected"),
    [
        ("26.2", {"python3": "3.15"}, ("3.15", "2.16.0")),
        ("15.0", {"python3": "3.9", "python3.12": "3.12"}, ("3.12", "2.16.0")),
        ("15.0", {"python3": "3.10", "python3.12": "3.12"}, ("3.12", "2.16.0")),
        ("15.0", {"python3": "3.10"}, ("3.10", "2.13.0")),
        ("14.7.1", {"python3": "3.15", "python3.13": "3.13"}, ("3.13", "2.13.0")),
        (None, {"python3": "3.11", "python3.14": "3.14"}, ("3.11", "2.13.0")),
        (None, {"python3": "3.15"}, ("3.15", "2.16.0")),
    ],
)
def test_the_python_and_the_torch_fit(macos, pythons, expected, run):
    assert installed(run(macos, pythons)) == expected


def test_a_named_torch_gets_a_python_that_fits_it(run):
    finished = run("26.0", {"python3": "3.15", "python3.11": "3.11"}, TORCH="2.11.0")
    assert installed(finished) == ("3.11", "2.11.0")


@pytest.mark.parametrize(
    ("macos", "python", "machine", "wanted"),
    [
        ("15.5", "3.9", "arm64", "3.11 to 3.15"),
        ("14.0", "3.15", "arm64", "3.10 to 3.14"),
        ("15.5", "3.12", "x86_64", "arm64"),
    ],
)
def test_without_a_python_that_fits_it_says_what_to_install(
    macos, python, machine, wanted, run, tmp_path
):
    finished = run(macos, {"python3": python}, machine)
    (sentence,) = finished.stderr.splitlines()
    assert finished.returncode == 1
    assert wanted in sentence
    assert not (tmp_path / ".venv").exists()


@pytest.mark.parametrize(("old", "used"), [("3.9", "3.13"), ("3.12", "3.12")])
def test_an_old_venv_is_kept_only_if_it_fits(old, used, run):
    assert installed(run("15.5", {"python3": "3.13"}, old_venv=old)) == (used, "2.16.0")


def test_a_venv_that_the_user_named_is_never_cleared(run):
    finished = run("15.5", {"python3": "3.13"}, old_venv="3.9", VENV="mine")
    assert finished.returncode == 1
    assert "mine does not fit" in finished.stderr
