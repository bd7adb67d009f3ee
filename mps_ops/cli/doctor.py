"""Show the versions and the chip, and check every family of kernels against the CPU."""

import argparse
import json
from dataclasses import asdict
from typing import Any

from tqdm import tqdm

from mps_ops.cli.machine import CannotRun, open_device, versions
from mps_ops.codegen.assembly import METAL_TYPES
from mps_ops.families.gemm.configs import GemmConfig
from mps_ops.registry import measurements
from mps_ops.registry.family import KERNEL_SETS
from mps_ops.runtime import kernels, settings
from mps_ops.runtime.device import Device
from mps_ops.tuning import survey


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print a report to attach to a bug")


def run(options: argparse.Namespace) -> int:
    report: dict[str, Any] = {
        "versions": versions(),
        "device": None,
        "families": [],
        "tuned": [],
        "problem": None,
    }
    if not options.json:
        _print_rows(versions())
    try:
        device = open_device()
    except CannotRun as error:
        if not options.json:
            raise
        report["problem"] = str(error)
    else:
        report["tuned"] = tuned = _tuned_dtypes(device)
        if not options.json:
            _print_rows({"GPU": device.describe(), "cache": str(settings.cache_folder())})
            lack = "no, so large products stay on stock: run `mps-ops tune`"
            _print_rows({"tuned": f"for {', '.join(tuned)}" if tuned else lack})
        report.update(device=asdict(device), families=_check_families(device))

    faults = [check["fault"] for family in report["families"] for check in family["checks"]]
    report["ok"] = report["problem"] is None and not any(faults)
    if options.json:
        print(json.dumps(report, indent=2))
    else:
        _print_families(report["families"])
        advice = "Please report this, with the output of `mps-ops doctor --json`."
        print(
            f"\n{faults.count(None)} of {len(faults)} checks passed.",
            "" if report["ok"] else advice,
        )
    return 0 if report["ok"] else 1


def _tuned_dtypes(device: Device) -> list[str]:
    """Returns those for which `mps-ops tune` has been run to its end."""
    if GemmConfig.unsupported_reason(device):
        return []
    return [
        str(dtype).removeprefix("torch.")
        for dtype in METAL_TYPES
        if all(measurements.find(problem, device) for problem in survey.problems([dtype], device))
    ]


def _check_families(device: Device) -> list[dict[str, Any]]:
    results: dict[str, dict[str, Any]] = {
        family.name: {
            "name": family.name,
            "unavailable": family.unsupported_reason(device),
            "checks": [],
        }
        for family in KERNEL_SETS
    }
    available = [family for family in KERNEL_SETS if not family.unsupported_reason(device)]
    samples = [(family.name, kernel) for family in available for kernel in family.samples()]
    for name, kernel in tqdm(samples, desc="checking", unit="kernel", leave=False, disable=None):
        results[name]["checks"].append(
            {"kernel": kernel.name, "fault": kernels.run_self_test(kernel)}
        )
    return list(results.values())


def _print_rows(rows: dict[str, str]) -> None:
    for name, value in rows.items():
        print(f"{name:<21} {value}", flush=True)


def _print_families(families: list[dict[str, Any]]) -> None:
    print()
    for family in families:
        failures = [check for check in family["checks"] if check["fault"]]
        status = "FAILED" if failures else "ok"
        if family["unavailable"]:
            status = f"not available: {family['unavailable']}"
        _print_rows({family["name"]: status})
        for check in failures:
            print(f"  {check['kernel']}: {check['fault']}")
