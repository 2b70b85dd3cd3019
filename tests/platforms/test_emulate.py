"""The script that installs the emulated Pythons. Stubs replace every program that it would call."""

import os
import platform
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="needs x86-64 Linux"
)


def test_only_a_folder_that_the_script_made_is_replaced(tmp_path):
    for name in ("qemu-aarch64-static", "wine", "micromamba"):
        (tmp_path / name).write_text("#!/bin/sh\nexit 7\n")
        (tmp_path / name).chmod(0o755)
    environment = os.environ | {"EMULATORS": str(tmp_path), "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    command = [Path(__file__).with_name("emulate.sh"), "arm"]
    notes = tmp_path / "arm" / "notes"
    notes.parent.mkdir()
    notes.touch()
    refused = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert notes.exists() and "was not made by this script" in refused.stderr
    (tmp_path / "arm" / "installed").write_text("other requirements")
    assert subprocess.run(command, env=environment).returncode == 7 and not notes.exists()
