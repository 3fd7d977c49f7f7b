#!/usr/bin/env python3
"""Run linkgauge and nvbandwidth in turn on one GPU, and print how they compare.

Exits 1 if a target is missed. Set CUDA_VISIBLE_DEVICES to choose the GPU.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from statistics import median
from typing import Any

HOST_TESTS = [
    f"{flow}{ways}_memcpy_{engine}"
    for engine in ("ce", "sm")
    for flow in ("host_to_device", "device_to_host", "all_to_host", "host_to_all")
    for ways in ("", "_bidirectional")
] + ["host_device_latency_sm"]
ONE_WAY_TESTS = [name for name in HOST_TESTS if "memcpy" in name and "bidirectional" not in name]
COMMON_TESTS = [*HOST_TESTS, "device_local_copy"]
# nvbandwidth's split-warp threads repeat the same 16 bytes in each loop, which caches can serve.
# With one loop there are no repeats, so that run is the reference for these tests.
SPLIT_WARP_TESTS = [name for name in HOST_TESTS if name.endswith("bidirectional_memcpy_sm")]
WITHOUT_REPEATS = ["--loopCount", "1", "-i", "5", "-s", "-t", *SPLIT_WARP_TESTS]
# On a quiet host. On a busy one linkgauge takes more samples.
LEAST_LEAD = 20
# Larger than a CPU's cache.
COPYING_PROGRAM = "a, b = bytearray(400 << 20), bytearray(400 << 20)\nwhile True: b[:] = a"
SWEPT_TEST = "host_to_device_memcpy_sm"
LEAST_SHARE_OF_PEAK = {
    "device_local_copy_sm": 0.88,
    "device_local_copy_tma": 0.86,
    "device_local_read_sm": 0.93,
    "device_local_write_sm": 0.95,
}


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_gib: float
    output: Any

    def cell(self, name: str) -> Any:
        return next(test for test in self.output["tests"] if test["name"] == name)["cells"][0]

    def value(self, name: str) -> float:
        if "nvbandwidth" not in self.output:
            return float(self.cell(name)["value"])
        tests = self.output["nvbandwidth"]["testcases"]
        return float(next(test for test in tests if test["name"] == name)["sum"])


def run(program: str, *arguments: str, **environment: str) -> Run:
    """Time the whole process, on the first visible GPU."""
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": gpu, **environment}
    with tempfile.TemporaryFile() as output:
        began = time.perf_counter()
        process = subprocess.Popen([program, *arguments, "-j"], stdout=output, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
        process.returncode = os.waitstatus_to_exitcode(status)
        # With 3, linkgauge has measured, but cannot tell the health of a link on a busy host.
        if process.returncode not in (0, 3):
            sys.exit(f"{program} {' '.join(arguments)} exited with {process.returncode}")
        output.seek(0)
        return Run(seconds, usage.ru_maxrss / 2**20, json.load(output))


def row(what: str, text: str, holds: bool) -> bool:
    print(f"{'ok    ' if holds else 'MISSED'} {what:<44} {text}", flush=True)
    return holds


def spread(values: list[float]) -> float:
    return (max(values) - min(values)) / median(values)


def agreement(name: str, ours: list[Run], theirs: list[Run]) -> bool:
    mine, peer = ([run.value(name) for run in runs] for runs in (ours, theirs))
    opposed = "bidirectional" in name and name.startswith("host_to")
    slack = 0.05 if opposed else 0.015
    inside = min(peer) * (1 - slack) <= median(mine) <= max(peer) * (1 + slack)
    steady = name not in ONE_WAY_TESTS or spread(mine) <= max(0.01, spread(peer))
    text = (
        f"{median(mine):8.2f} (spread {spread(mine):5.1%})   "
        f"peer {min(peer):8.2f} to {max(peer):8.2f} (spread {spread(peer):5.1%})"
    )
    return row(name, text, inside and steady)


def lead(ours: list[Run], theirs: list[Run]) -> tuple[float, str]:
    mine, peer = (median(run.seconds for run in runs) for runs in (ours, theirs))
    return peer / mine, f"{mine:.2f} s against {peer:.2f} s: {peer / mine:.1f}x"


def on_busy_host(linkgauge: str, nvbandwidth: str, rounds: int, processes: int) -> list[bool]:
    """Compare the one-way copies beside processes that copy memory."""
    arguments = ["-b", "512", "-t", *ONE_WAY_TESTS]
    load = [subprocess.Popen([sys.executable, "-c", COPYING_PROGRAM]) for _ in range(processes)]
    ours, theirs = [], []
    try:
        # They first have to fill their buffers.
        time.sleep(3)
        for _ in range(rounds):
            theirs.append(run(nvbandwidth, *arguments))
            ours.append(run(linkgauge, *arguments))
    finally:
        for process in load:
            process.kill()
    print(f"       {f'whole process, {len(ONE_WAY_TESTS)} tests':<44} {lead(ours, theirs)[1]}")
    return [agreement(name, ours, theirs) for name in ONE_WAY_TESTS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nvbandwidth", help="the path of an nvbandwidth binary")
    parser.add_argument("--linkgauge", default="target/release/linkgauge")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--skip-large", action="store_true", help="leave out the runs at 20 GiB")
    parser.add_argument(
        "--busy",
        type=int,
        metavar="N",
        help="compare only the one-way copies, beside N processes that copy memory",
    )
    options = parser.parse_args()
    linkgauge: str = options.linkgauge
    common = ["-b", "512", "-t", *COMMON_TESTS]

    with tempfile.TemporaryDirectory() as empty:
        cold = run(linkgauge, *common, CUDA_CACHE_PATH=empty)
    default = run(linkgauge)
    host, gpu = (default.output["inventory"][key][0] for key in ("hosts", "gpus"))
    print(f"{gpu['name']}, driver {host.get('driver_version')}", flush=True)
    if options.busy is not None:
        held = on_busy_host(linkgauge, options.nvbandwidth, options.rounds, options.busy)
        sys.exit(0 if all(held) else 1)

    ours, theirs, unrepeated, local = [], [], [], []
    for _ in range(options.rounds):
        theirs.append(run(options.nvbandwidth, *common))
        ours.append(run(linkgauge, *common))
        unrepeated.append(run(options.nvbandwidth, *WITHOUT_REPEATS))
        local.append(run(linkgauge, "-t", *LEAST_SHARE_OF_PEAK))

    factor, times = lead(ours, theirs)
    held = [row(f"whole process, {len(COMMON_TESTS)} tests", times, factor >= LEAST_LEAD)]
    for name in HOST_TESTS:
        held.append(agreement(name, ours, unrepeated if name in SPLIT_WARP_TESTS else theirs))
        if name in SPLIT_WARP_TESTS:
            repeated = median(run.value(name) for run in theirs)
            print(f"{'':79}peer with repeats {repeated:.2f}")
    for name, least in LEAST_SHARE_OF_PEAK.items():
        value = median(run.value(name) for run in local)
        share = value / local[0].cell(name)["ceiling"]
        held.append(row(name, f"{value:8.2f}: {share:.2%} of clock x width", share >= least))
    held.append(row("peak host memory", f"{default.peak_gib:.2f} GiB", default.peak_gib <= 1.5))
    check = median(run(linkgauge, "check").seconds for _ in range(options.rounds))
    held.append(row("check", f"{check:.2f} s", check <= 1))
    others = {
        "the same tests, empty JIT cache": cold,
        "every test": default,
        "every test, -b 1": run(linkgauge, "-b", "1"),
        "one test": run(linkgauge, "-t", "0"),
    }
    if not options.skip_large:
        sweep = run(linkgauge, "sweep", "-t", SWEPT_TEST, "--from", "4K", "--to", "20G")
        factor, times = lead([sweep], [run(options.nvbandwidth, "-t", SWEPT_TEST, "-b", "20480")])
        held.append(row("sweep to 20 GiB, against that one size", times, factor >= 2))
        others["tests 0, 1, 16, 17 and 39, -b 20480"] = run(
            linkgauge, "-b", "20480", "-t", "0", "1", "16", "17", "39"
        )
    for what, other in others.items():
        print(f"       {what:<44} {other.seconds:8.2f} s")
    sys.exit(0 if all(held) else 1)


if __name__ == "__main__":
    main()
