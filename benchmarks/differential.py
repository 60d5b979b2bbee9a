"""Converts many random graphs, and compares the files with ONNX Runtime. Graph N is the same in every run."""

import argparse
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cache
from pathlib import Path
from random import Random

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from random_graphs import random_case
from verdicts import outcome

from convkit import load_rules

rules = cache(load_rules)


def judge(seed, options):
    return outcome(random_case(Random(seed)), rules=rules(), **options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0, help="the number of the first graph")
    parser.add_argument("--target", default="tflite")
    parser.add_argument("--tolerance", type=float, default=1e-4, help="as a share of an output's largest value")
    parser.add_argument("--validate", action="store_true", help="also count the right files that validation refuses")
    options = vars(parser.parse_args())
    first, counts, worker = options.pop("first"), Counter(), ProcessPoolExecutor(1)
    for seed in range(first, first + options.pop("count")):
        try:
            verdict, reason = worker.submit(judge, seed, options).result()
        except BrokenProcessPool:
            verdict, reason, worker = "abort", "", ProcessPoolExecutor(1)
        except Exception as error:
            verdict, reason = "crash", repr(error)
        counts[verdict] += 1
        if verdict != "right":
            print(f"graph {seed}: {verdict}: {' '.join(reason.split())}", flush=True)
        if counts.total() % 500 == 0:
            print(dict(counts), flush=True)
    print(dict(counts))
    return any(verdict not in ("right", "no answer") for verdict in counts)


if __name__ == "__main__":
    sys.exit(main())
