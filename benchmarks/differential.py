"""Converts many random graphs, and compares the files with ONNX Runtime. Graph N is the same in every run."""

import argparse
import sys
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cache
from pathlib import Path
from random import Random

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.random_graphs import random_case
from support.verdicts import SETTINGS, outcome
from support.wide_graphs import wide_case

from convkit import load_rules

rules = cache(load_rules)


def judge(seed, setting, wide, options):
    return outcome((wide_case if wide else random_case)(Random(seed)), rules(), *setting.split(":"), **options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("settings", nargs="*", default=SETTINGS, help="TARGET or TARGET:QUANTIZATION; they take turns")
    parser.add_argument("--first", type=int, default=0, help="the number of the first graph")
    parser.add_argument("--tolerance", type=float, default=1e-4, help="as a share of a float output's largest value")
    parser.add_argument("--validate", action="store_true", help="also count the right files that validation refuses")
    parser.add_argument("--wide", action="store_true", help="draw wide-ranging values, thresholds and extreme sizes")
    options = vars(parser.parse_args())
    first, settings, wide = options.pop("first"), options.pop("settings"), options.pop("wide")
    counts, worker = defaultdict(Counter), ProcessPoolExecutor(1)
    for seed in range(first, first + options.pop("count")):
        setting = settings[seed % len(settings)]
        try:
            verdict, reason = worker.submit(judge, seed, setting, wide, options).result()
        except BrokenProcessPool:
            verdict, reason, worker = "abort", "", ProcessPoolExecutor(1)
        except Exception as error:
            verdict, reason = "crash", repr(error)
        counts[setting][verdict] += 1
        if verdict != "right":
            print(f"graph {seed} for {setting}: {verdict}: {' '.join(reason.split())}", flush=True)
    for setting in sorted(counts):
        print(setting, dict(counts[setting].most_common()))
    return any(
        verdict not in ("right", "coarse", "refused", "no answer") for tally in counts.values() for verdict in tally
    )


if __name__ == "__main__":
    sys.exit(main())
