"""Stores the tuner's results for each kind of Mac. docs/tuning.md describes the file."""

import functools
import json
import os
import time
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock

from mps_ops import _C
from mps_ops.codegen.assembly import digest_of
from mps_ops.registry.family import Problem, family_of
from mps_ops.runtime import settings
from mps_ops.runtime.device import Device
from mps_ops.runtime.files import write_atomically

FORMAT = 2
ATEN = "stock"

_FACTS = ("chip", "cores", "macos", "torch", "family", "kernels")  # the keys of _machine()

Document = dict[str, Any]  # the file's JSON
Machine = frozenset[tuple[str, Any]]
Results = dict[Machine, dict[str, "Measurement"]]


class Measurement(NamedTuple):
    winner: str  # a config as it prints, or ATEN
    best_config: str  # the winner among ours
    problem: str  # the one that was timed for the whole bucket
    microseconds: Mapping[str, float]


class _Corrupt(ValueError):
    pass


class _TooNew(ValueError):
    pass


MIGRATIONS: dict[int, Callable[[Document], Document]] = {}  # by the format that each upgrades
SUCCESSORS: dict[str, str] = {}  # for a digest of kernels, the later one that keeps its results

_unsaved: dict[Path, Results] = {}  # what could not be written still holds in this process


def path() -> Path:
    return settings.cache_folder() / "tuning.json"


def find(problem: Problem, device: Device) -> Measurement | None:
    return all_like(problem, device).get(family_of(problem).bucket(problem))


def all_like(problem: Problem, device: Device) -> Mapping[str, Measurement]:
    """Returns this Mac's results for the problem's family, by bucket."""
    return _known(path()).get(_machine(problem, device), {})


def store(problem: Problem, device: Device, measurement: Measurement) -> None:
    file = path()
    pending = _unsaved.setdefault(file, {})
    bucket = family_of(problem).bucket(problem)
    pending.setdefault(_machine(problem, device), {})[bucket] = measurement
    try:
        target = Path(os.path.realpath(file))  # so that all links to one file share a lock
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{target}.lock"):
            document = _read_or_move_aside(file)
            _add_to(document, pending)
            write_atomically(file, json.dumps(document, indent=2) + "\n")
        pending.clear()
    except (OSError, _TooNew) as error:
        message = f"mps_ops cannot save to {file}, so tuning lasts for this process only: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    finally:
        reload()


def reload() -> None:
    _known.cache_clear()
    _C.clear_plan_cache()


def _machine(problem: Problem, device: Device) -> Machine:
    family = family_of(problem)
    facts = {
        "chip": f"simulator as {device.name}" if device.simulated else device.name,
        "cores": device.cores,
        "macos": ".".join(map(str, device.macos_version[:2])),
        "torch": str(torch.__version__),
        "family": family.name,
        "kernels": digest_of(tuple(family.sources)),
    }
    return frozenset(facts.items())


@functools.cache
def _known(file: Path) -> Results:
    try:
        stored = _results_in(_read_or_move_aside(file), file)
    except (OSError, _TooNew) as error:
        warnings.warn(f"mps_ops ignores {file}: {error}", RuntimeWarning, stacklevel=1)
        stored = {}
    return _merged(stored, _unsaved.get(file, {}))


def _merged(old: Results, new: Results) -> Results:
    return {machine: {**old.get(machine, {}), **new.get(machine, {})} for machine in old | new}


def _read_or_move_aside(file: Path) -> Document:
    try:
        return _parsed(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        pass
    except _Corrupt as error:
        target = os.path.realpath(file)
        aside = f"{target}.corrupt-{time.time_ns()}"
        os.replace(target, aside)
        message = f"mps_ops could not read {file} ({error}), and has moved it to {aside}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return {"format": FORMAT, "machines": []}


def _parsed(text: bytes) -> Document:
    try:
        document: Document = json.loads(text)
        if document["format"] <= FORMAT:
            if not isinstance(document["machines"], list):
                raise TypeError("machines is not a list")
            while document["format"] < FORMAT:
                document = MIGRATIONS[document["format"]](document)
            return document
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise _Corrupt(f"{type(error).__name__}: {error}") from None
    raise _TooNew(f"it has format {document['format']}, from a newer mps_ops")


def _machine_in(entry: Any) -> Machine | None:
    """Returns the machine that an item of `machines` is for, or None if the item is damaged."""
    try:
        machine = frozenset((fact, entry["machine"][fact]) for fact in _FACTS)
        return machine if isinstance(entry["results"], dict) else None
    except (KeyError, TypeError):
        return None


def _measurement_in(fields: Any) -> Measurement | None:
    """Returns the measurement that a bucket holds, or None if it is damaged."""
    try:
        measurement = Measurement(*(fields[name] for name in Measurement._fields))
    except (KeyError, TypeError):
        return None
    return measurement if all(isinstance(text, str) for text in measurement[:3]) else None


def _results_in(document: Document, file: Path) -> Results:
    results: Results = {}
    damaged = []
    for index, entry in enumerate(document["machines"]):
        machine = _machine_in(entry)
        if machine is None:
            damaged.append(f"machines[{index}]")
            continue
        digest = entry["machine"]["kernels"]
        machine = machine - {("kernels", digest)} | {("kernels", SUCCESSORS.get(digest, digest))}
        for bucket, fields in entry["results"].items():
            if measurement := _measurement_in(fields):
                results.setdefault(machine, {})[bucket] = measurement
            else:
                damaged.append(f"machines[{index}].results[{bucket!r}]")
    if damaged:
        message = f"mps_ops ignores these damaged entries of {file}: {', '.join(damaged)}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return results


def _add_to(document: Document, results: Results) -> None:
    """Adds the results in place, and keeps whatever else the document holds, known or not."""
    # Where a machine has two entries, the later one is read last and so wins.
    entries = {_machine_in(entry): entry for entry in document["machines"]}
    for machine, found in results.items():
        if machine not in entries:
            entries[machine] = {"machine": dict(sorted(machine)), "results": {}}
            document["machines"].append(entries[machine])
        buckets = entries[machine]["results"]
        for bucket, measurement in found.items():
            old = buckets.get(bucket)
            buckets[bucket] = {**(old if isinstance(old, dict) else {}), **measurement._asdict()}
        entries[machine]["results"] = dict(sorted(buckets.items()))
