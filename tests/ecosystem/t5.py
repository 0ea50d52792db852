"""Runs examples/t5 on the real flan-t5-small, which it downloads through huggingface_hub."""

import subprocess
import sys

from huggingface_hub import hf_hub_download

weights = hf_hub_download("google/flan-t5-small", "model.safetensors")
subprocess.run([sys.argv[1], weights, "examples/t5/reviews.safetensors"], check=True)
