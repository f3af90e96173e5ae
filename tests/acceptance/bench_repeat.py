"""Runs the benchmark several times, and prints the median of each figure as one JSON object.

Usage: python bench_repeat.py RUNS [PART...]    Each run's own figures go to standard error.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path


def run(parts):
    """In a process of its own, so that no run inherits the memory or the limits of another."""
    done = subprocess.run([sys.executable, Path(__file__).with_name("bench.py"), *parts], stdout=subprocess.PIPE)
    if done.returncode:
        sys.exit(done.returncode)
    print(done.stdout.decode(), end="", file=sys.stderr)
    return json.loads(done.stdout)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runs", type=int)
    parser.add_argument("parts", nargs="*", default=[], help="as for bench.py")
    arguments = parser.parse_args()
    if arguments.runs < 1:
        parser.error("there must be at least one run")
    runs = [run(arguments.parts) for _ in range(arguments.runs)]
    medians = {name: float(f"{statistics.median(figures[name] for figures in runs):.3g}") for name in runs[0]}
    print(json.dumps(medians, indent=2))
