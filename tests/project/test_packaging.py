"""What setup.py says on a machine that cannot build, and what a wheel would hold."""

import pytest
from setuptools import find_packages
from setuptools.config.pyprojecttoml import read_configuration

from tools.macos.cross_build import CHECKOUT, flag_faults, setup_arguments


def test_the_flags_for_a_mac():
    assert flag_faults(setup_arguments()) == []


@pytest.mark.parametrize(
    ("machine", "macos", "sentence"),
    [("x86_64", "15.0", "is for Intel"), ("arm64", "13.6", "macOS 14 or newer, but this is 13.6")],
)
def test_an_unfit_mac_gets_one_sentence(machine, macos, sentence):
    with pytest.raises(SystemExit, match=sentence):
        setup_arguments(machine, macos)


def test_a_missing_compiler_gets_one_sentence(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(SystemExit, match="xcode-select --install"):
        setup_arguments()


def test_every_package_is_listed():
    listed = read_configuration(CHECKOUT / "pyproject.toml")["tool"]["setuptools"]["packages"]
    assert {*find_packages(CHECKOUT, include=["mps_ops*"]), "mps_ops.kernels"} == set(listed)
