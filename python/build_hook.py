"""Builds the command and both libraries with cargo, and puts them into the wheel."""

import json
import shutil
import subprocess
import sys
import sysconfig
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

BUILDS = {
    "cuslab": "build --features cli --bin cuslab",
    "libcuslab.so": "rustc --lib --no-default-features --features capi --crate-type cdylib",
    "libcuslab_preload.so": "build --package cuslab-preload",
}


class Cargo(BuildHookInterface):  # type: ignore[misc, type-arg, unused-ignore]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if sys.platform != "linux":
            sys.exit("the cuslab package is for Linux")
        if version == "editable":
            sys.exit("cuslab has compiled parts, so install it without --editable")
        if not shutil.which("cargo"):
            sys.exit("building cuslab needs Rust 1.88 or later, and cargo is not on the PATH")
        files = {self.built(name): f"cuslab/{name}" for name in BUILDS}
        build_data["force_include"] |= files | {"include/cuslab.h": "cuslab/cuslab.h"}
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_")

    def built(self, name: str) -> str:
        """Builds one file, and returns its path."""
        options = ["--release", "--locked", "--message-format=json-render-diagnostics"]
        command = ["cargo", *BUILDS[name].split(), *options]
        messages = map(json.loads, subprocess.check_output(command, cwd=self.root).splitlines())
        paths: list[str] = [path for it in messages for path in it.get("filenames", ())]
        return next(path for path in reversed(paths) if path.endswith(f"/{name}"))
