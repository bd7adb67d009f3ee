"""This pytest plugin is for a GPU without simdgroup matrices, such as GitHub's virtual ones.

It skips a test at the moment that the test asks for them, and does nothing on any other GPU.
Load it with: python -m pytest -p tools.macos.skip_simdgroup
"""

import contextlib
import re
import subprocess
import sys
from collections.abc import Callable, Generator, Iterator
from typing import Any
from unittest import mock

import pytest
import torch

from mps_ops import _C
from mps_ops.families.gemm.configs import GemmConfig
from mps_ops.runtime.device import OLDEST_FAMILY, Device, current_device

_USES_MATRICES = re.compile(r"simdgroup_(matrix|multiply|\w+8x8)|mpp::")
_REASON = "this GPU has no simdgroup matrices"
_REQUESTS = pytest.StashKey[list[str]]()


@contextlib.contextmanager
def skipping(gpu: Device) -> Iterator[list[str]]:
    """Skips whatever would need simdgroup matrices on `gpu`, and yields a list of those calls."""
    requests: list[str] = []

    def watch(owner: object, name: str, needs_matrices: Callable[..., object]) -> None:
        original = getattr(owner, name)

        def watched(*args: Any, **kwargs: Any) -> Any:
            if needs_matrices(*args, **kwargs):
                requests.append(name)
                pytest.skip(_REASON)
            return original(*args, **kwargs)

        patches.enter_context(mock.patch.object(owner, name, watched))

    with contextlib.ExitStack() as patches:
        # Plans for another chip are only looked at, so they need no GPU.
        watch(GemmConfig, "rejection", lambda config, problem, device: device.family == gpu.family)
        watch(_C, "compile_kernel", lambda source, name: _USES_MATRICES.search(source))
        watch(torch.mps, "compile_shader", lambda source: _USES_MATRICES.search(source))
        watch(subprocess.Popen, "__init__", lambda process, args, *_, **__: _runs_mps_ops(args))
        yield requests


def _runs_mps_ops(command: object) -> bool:
    """Another process cannot be watched, so any that may launch kernels is taken to need them."""
    if not isinstance(command, list | tuple) or command[0] != sys.executable:
        return False
    return "-c" in command[1:2] or list(command[1:3]) == ["-m", "mps_ops"]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    gpu = current_device()
    if gpu is None or gpu.family >= OLDEST_FAMILY:
        return (yield)
    with skipping(gpu) as requests:
        item.stash[_REQUESTS] = requests
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """A thread, Dynamo or the test itself may have turned the skip into another exception."""
    report = yield
    if report.failed and item.stash.get(_REQUESTS, None):
        report.outcome = "skipped"
        report.longrepr = str(item.path), item.location[1] or 0, _REASON
    return report
