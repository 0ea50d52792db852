"""Prints how many test cases passed, failed and were skipped.   usage: count_tests.py BAZEL_TESTLOGS"""

import sys
from pathlib import Path
from xml.etree import ElementTree

cases = [case for log in Path(sys.argv[1]).rglob("test.xml") for case in ElementTree.parse(log).iter("testcase")]
failed = sum(case.find("failure") is not None or case.find("error") is not None for case in cases)
skipped = sum(case.find("skipped") is not None for case in cases)
print(f"{len(cases) - failed - skipped} passed, {failed} failed, {skipped} skipped")
sys.exit(failed > 0 or not cases)
