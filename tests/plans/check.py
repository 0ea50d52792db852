"""Holds each benchmark's plan for an H100 against h100.json, and compiles its generated kernels.

A pattern that stops matching changes no result, so no other test would show it.
usage: check.py MEZZO USER_NETWORKS [--update]
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PLANS = Path("tests/plans/h100.json")


def plan_of(workload, cache):
    """A workload is its source, its name, its batch and its precision."""
    source, name, batch, precision = workload.split()
    own = [sys.argv[1], "profile", "--plan", "--compile", "--json", "--gpu", "h100"]
    command = [*own, "--model", name, "--batch-size", batch, "--precision", precision]
    if source == "user":
        command = [sys.argv[2], name, batch, precision, "plan"]
    run = subprocess.run(command, check=False, capture_output=True, env={**os.environ, "XDG_CACHE_HOME": cache})
    if run.returncode != 0:
        sys.exit(f"{workload}: {run.stderr.decode()}")
    plan = json.loads(run.stdout.splitlines()[-1])
    return {
        "kernels": plan["kernels"],
        "gb": round(plan["bytes"] / 1e9, 2),
        "peak_gib": round(plan["peak_gib"], 2),
        "patterns": plan["patterns"],
    }


def main():
    held = json.loads(PLANS.read_text())
    with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor(2) as pool:
        plans = dict(zip(held, pool.map(lambda workload: plan_of(workload, cache), held), strict=True))
    if "--update" in sys.argv:
        PLANS.write_text("{\n" + ",\n".join(f"{json.dumps(key)}: {json.dumps(plans[key])}" for key in plans) + "\n}\n")
        return
    faults = [f"{key}:\n  was {held[key]}\n  is  {plans[key]}" for key in held if plans[key] != held[key]]
    rows = re.findall(r'row<\w+> *\("([^"]+)"', Path("ops/fusion/patterns.cc").read_text())
    matched = {entry.split(" x ")[1] for plan in plans.values() for entry in plan["patterns"]}
    # The test of the random networks' plans has these.
    matched |= {row for row in rows if "drop_path" in row} | {"conv2d of few groups", "relu + scale"}
    faults += [f"no workload has the pattern {row}" for row in rows if row not in matched]
    if faults or not rows:
        sys.exit("\n".join([*faults, "If that is meant, run: make plans"]))


main()
