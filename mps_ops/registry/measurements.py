"""What the tuner found on this kind of Mac. docs/tuning.md describes the file."""

import functools
import json
import os
import time
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock

from mps_ops import _C
from mps_ops.codegen.assembly import kernels_digest
from mps_ops.registry.problems import GemmProblem
from mps_ops.runtime import settings
from mps_ops.runtime.device import Device
from mps_ops.runtime.files import write_atomically

FORMAT = 1
STOCK = "stock"

Machine = frozenset[tuple[str, Any]]
Results = dict[Machine, dict[str, "Measurement"]]


class Measurement(NamedTuple):
    winner: str  # a config as it prints, or STOCK
    best_config: str  # the winner among ours
    problem: str  # the one that stood for its bucket
    microseconds: Mapping[str, float]


class _Corrupt(ValueError):
    pass


class _TooNew(ValueError):
    pass


_unsaved: dict[Path, Results] = {}  # what could not be written still holds in this process


def path() -> Path:
    return settings.cache_folder() / "tuning.json"


def bucket_of(problem: GemmProblem) -> str:
    """M and the batch go up to a power of two. N and K, which a model fixes, to half an octave."""

    def power_of_two(size: int) -> int:
        return 1 << max(size - 1, 0).bit_length()

    def half_octave(size: int) -> int:
        above = power_of_two(size)
        return 3 * above // 4 if size <= 3 * above // 4 else above

    words = [
        str(problem.dtype).removeprefix("torch."),
        problem.orientation,
        f"batch<={power_of_two(problem.batch)} M<={power_of_two(problem.m)}",
        f"N<={half_octave(problem.n)} K<={half_octave(problem.k)}",
        "aligned" if problem.a.vectorized and problem.b.vectorized else "unaligned",
        "fused" if problem.epilogue.saves_a_launch else "plain",
    ]
    return " ".join(words)


def find(problem: GemmProblem, device: Device) -> Measurement | None:
    return _known(path()).get(_machine(device), {}).get(bucket_of(problem))


def store(problem: GemmProblem, device: Device, measurement: Measurement) -> None:
    file = path()
    pending = _unsaved.setdefault(file, {})
    pending.setdefault(_machine(device), {})[bucket_of(problem)] = measurement
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{file}.lock"):
            write_atomically(file, _to_text(_merged(_read_or_set_aside(file), pending)))
        pending.clear()
    except (OSError, _TooNew) as error:
        message = f"mps_ops cannot save to {file}, so tuning lasts for this process only: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    finally:
        reload()


def reload() -> None:
    _known.cache_clear()
    _C.clear_plan_cache()


def _machine(device: Device) -> Machine:
    facts = {
        "chip": f"simulator as {device.name}" if device.simulated else device.name,
        "cores": device.cores,
        "macos": ".".join(map(str, device.macos_version[:2])),
        "torch": str(torch.__version__),
        "kernels": kernels_digest(),
    }
    return frozenset(facts.items())


@functools.cache
def _known(file: Path) -> Results:
    try:
        stored = _read_or_set_aside(file)
    except (OSError, _TooNew) as error:
        warnings.warn(f"mps_ops ignores {file}: {error}", RuntimeWarning, stacklevel=1)
        stored = {}
    return _merged(stored, _unsaved.get(file, {}))


def _merged(old: Results, new: Results) -> Results:
    return {machine: {**old.get(machine, {}), **new.get(machine, {})} for machine in old | new}


def _read_or_set_aside(file: Path) -> Results:
    try:
        return _from_text(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except _Corrupt as error:
        aside = file.with_name(f"{file.name}.corrupt-{time.time_ns()}")
        os.replace(file, aside)
        message = f"mps_ops could not read {file} ({error}), and has moved it to {aside}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return {}


def _from_text(text: bytes) -> Results:
    try:
        document = json.loads(text)
        if document["format"] <= FORMAT:
            return {
                frozenset(entry["machine"].items()): {
                    bucket: _checked(Measurement(**fields))
                    for bucket, fields in entry["results"].items()
                }
                for entry in document["machines"]
            }
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise _Corrupt(f"{type(error).__name__}: {error}") from None
    raise _TooNew(f"it has format {document['format']}, from a newer mps_ops")


def _checked(measurement: Measurement) -> Measurement:
    if not all(isinstance(each, str) for each in measurement[:3]):
        raise TypeError(f"expected text in {measurement[:3]}")
    return measurement


def _to_text(results: Results) -> str:
    machines = [
        {
            "machine": dict(sorted(machine)),
            "results": {bucket: found[bucket]._asdict() for bucket in sorted(found)},
        }
        for machine, found in results.items()
    ]
    return json.dumps({"format": FORMAT, "machines": machines}, indent=2) + "\n"
