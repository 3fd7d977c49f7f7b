#!/usr/bin/env python3
"""Build the release files into dist/: the crate, and an archive, a wheel and a .deb for each CPU.

Needs Rust, Python 3.11, binutils and dpkg-deb. The linker is Zig, from PyPI, which can link
against an older glibc than the building machine's.
"""

import argparse
import gzip
import hashlib
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parent.parent
DIST = ROOT / "dist"
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve()
CARGO_HOME = Path(os.environ.get("CARGO_HOME", Path.home() / ".cargo"))
TOOLS = TARGET / "release-tools"
PINNED = ["maturin==1.17.3", "ziglang==0.17.1"]
GLIBC = "2.28"
DEBIAN_CPUS = {"x86_64": "amd64", "aarch64": "arm64"}
COMPLETIONS = {
    "bash": "bash-completion/completions/linkgauge",
    "fish": "fish/vendor_completions.d/linkgauge.fish",
    "zsh": "zsh/vendor-completions/_linkgauge",
}
PACKAGE = tomllib.loads((ROOT / "Cargo.toml").read_text())["package"]
VERSION = PACKAGE["version"]


def run(*command: str | Path, **variables: str) -> str:
    environment = os.environ | variables
    return subprocess.check_output(command, cwd=ROOT, env=environment, text=True)


def write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def build_wheel(cpu: str) -> Path:
    """Return the binary, which the other packages share with the wheel."""
    triple = f"{cpu}-unknown-linux-gnu"
    # Zig lacks the flag by which build.rs exports NCCL's profiler, so export everything.
    linker = TOOLS / f"link-{cpu}"
    zig = f"CARGO_TARGET_{triple.upper().replace('-', '_')}_LINKER"
    write(linker, f'#!/bin/bash\nexec "${zig}" "${{@/-Wl,--dynamic-list=*/-rdynamic}}"\n')
    linker.chmod(0o755)
    sysroot = run("rustc", "--print", "sysroot").strip()
    places = {ROOT: ".", TARGET: "target", CARGO_HOME: "cargo", sysroot: "rust"}
    flags = [f"--remap-path-prefix={path}={name}" for path, name in places.items()]
    run(
        *("maturin", "build", "--release", "--zig", "--target", triple, "--out", DIST),
        *("--compatibility", "manylinux_" + GLIBC.replace(".", "_")),
        PATH=f"{TOOLS / 'bin'}:{os.environ['PATH']}",
        CARGO_ENCODED_RUSTFLAGS="\x1f".join([*flags, f"-Clinker={linker}"]),
    )
    binary = TARGET / triple / "release" / "linkgauge"
    for path in (ROOT / "src", TARGET, CARGO_HOME / "registry", sysroot):
        if f"{path}/".encode() in binary.read_bytes():
            sys.exit(f"{binary} names {path}")
    check_symbols(binary)
    return binary


def check_symbols(binary: Path) -> None:
    symbols = run("readelf", "--wide", "--dyn-syms", "--version-info", binary)
    versions = [*re.findall(r"GLIBC_([\d.]+)", symbols), GLIBC]
    newest = max(versions, key=lambda version: [int(part) for part in version.split(".")])
    if newest != GLIBC:
        sys.exit(f"{binary} needs glibc {newest}")
    if "dlopen@GLIBC" not in symbols:
        sys.exit(f"{binary} is not linked dynamically, so it could not load the driver")
    if "ncclProfiler_v" not in symbols:
        sys.exit(f"{binary} does not export the profiler that names NCCL's algorithm")


def notices() -> str:
    """The licences of every crate that the build uses."""
    tree = run("cargo", "tree", "--locked", "--edges=normal", "--prefix=none").splitlines()
    used = {tuple(line.split()[:2]) for line in tree[1:]}
    platform_only = ("--filter-platform", f"{platform.machine()}-unknown-linux-gnu")
    crates = json.loads(run("cargo", "metadata", "--format-version=1", *platform_only))["packages"]
    parts = []
    for crate in crates:
        if (crate["name"], f"v{crate['version']}") in used:
            parts.append(f"===== {crate['name']} {crate['version']}: {crate['license']} =====\n")
            files = sorted(Path(crate["manifest_path"]).parent.glob("LICEN[CS]E*"))
            parts += [file.read_text() for file in files if file.is_file()]
    return "\n".join(parts)


def fill_share(share: Path, binary: Path) -> None:
    run(binary, "install", "man", share / "man/man1")
    for page in sorted(share.glob("man/man1/*.1")):
        page.with_suffix(".1.gz").write_bytes(gzip.compress(page.read_bytes(), mtime=0))
        page.unlink()
    for shell, path in COMPLETIONS.items():
        write(share / path, run(binary, "install", "completions", shell))
    manual = share / "doc/linkgauge"
    shutil.copytree(ROOT / "docs", manual / "docs")
    shutil.copytree(ROOT / "recipes", share / "linkgauge/recipes")
    # The manual's links lead here.
    (manual / "recipes").symlink_to("../../linkgauge/recipes")
    for file in [*ROOT.glob("README*"), *ROOT.glob("LICENSE-*")]:
        shutil.copy(file, manual)
    write(manual / "THIRD-PARTY-LICENSES", notices())


def pack(cpu: str, binary: Path, stage: Path) -> None:
    """Make the archive and the .deb, which hold the same tree."""
    shutil.copy(binary, stage / "usr/bin")
    run("chmod", "--recursive", "u=rwX,go=rX", stage)
    name = f"linkgauge-{VERSION}-{cpu}-linux"
    run(
        *("tar", "--create", "--gzip", "--file", DIST / f"{name}.tar.gz", "--directory", stage),
        *("--sort=name", "--owner=0", "--group=0", "--numeric-owner"),
        *(f"--transform=s/^usr/{name}/", "usr"),
    )
    control = {
        "Package": "linkgauge",
        "Version": VERSION.replace("-", "~"),
        "Architecture": DEBIAN_CPUS[cpu],
        "Depends": f"libc6 (>= {GLIBC})",
        "Installed-Size": run("du", "-sk", "--apparent-size", stage / "usr").split()[0],
        "Description": PACKAGE["description"],
        **PACKAGE["metadata"]["debian"],
    }
    write(stage / "DEBIAN/control", "".join(f"{key}: {text}\n" for key, text in control.items()))
    # The dpkg of systems as old as our glibc cannot read zstd.
    run("dpkg-deb", "--root-owner-group", "-Zxz", "--build", stage, DIST)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--also", choices=DEBIAN_CPUS, help="cross-build for this CPU too")
    also: str | None = parser.parse_args().also
    os.umask(0o022)
    shutil.rmtree(DIST, ignore_errors=True)
    DIST.mkdir()
    run(sys.executable, "-m", "venv", TOOLS)
    run(TOOLS / "bin/pip", "install", "--quiet", "--disable-pip-version-check", *PINNED)

    # The wheels' builds verify the same files.
    run("cargo", "package", "--locked", "--no-verify")
    shutil.copy(TARGET / "package" / f"linkgauge-{VERSION}.crate", DIST)
    native = platform.machine()
    binaries = {cpu: build_wheel(cpu) for cpu in dict.fromkeys([native, also or native])}
    with TemporaryDirectory() as folder:
        stage = Path(folder, "stage")
        (stage / "usr/bin").mkdir(parents=True)
        fill_share(stage / "usr/share", binaries[native])
        for cpu, binary in binaries.items():
            pack(cpu, binary, stage)

    files = sorted(DIST.iterdir())
    sums = "".join(f"{hashlib.sha256(it.read_bytes()).hexdigest()}  {it.name}\n" for it in files)
    write(DIST / "SHA256SUMS", sums)
    print(sums, end="")


if __name__ == "__main__":
    main()
