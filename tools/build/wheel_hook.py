"""Has `make` build the extension for hatchling. CUDA and ARCH in the environment choose as they do there."""

import subprocess
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# Ranges, so that pip keeps the versions that PyTorch pins.
NVIDIA_WHEELS = [
    "nvidia-cublas>=13.1.1,<14",
    "nvidia-cuda-cupti>=13,<14",
    "nvidia-cuda-nvrtc>=13,<14",
    "nvidia-cudnn-cu13>=9.13,<10",
    "nvidia-nccl-cu13>=2.27,<3",
    "nvidia-nvjpeg>=13,<14",
]


class Hook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._folder = tempfile.TemporaryDirectory()
        subprocess.run(["make", "-C", self.root, "wheel-files", f"PREFIX={self._folder.name}"], check=True)
        if (marker := Path(self._folder.name, ".cuda")).exists():
            marker.unlink()
            build_data["dependencies"] += NVIDIA_WHEELS
        build_data["force_include"][self._folder.name] = "mezzo"
        # The oldest systems with the C++ runtime of GCC 12.
        build_data.update(pure_python=False, tag="cp312-abi3-manylinux_2_35_x86_64")
