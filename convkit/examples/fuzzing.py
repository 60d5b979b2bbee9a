"""Tries rules on random nodes, and shrinks what fails to an example."""

import faulthandler
import multiprocessing
import os
from collections import Counter
from collections.abc import Callable, Collection
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from random import Random

import onnx

from ..api import convert
from ..errors import ConvkitError, UnsupportedError
from ..frontend.reader import Model
from ..language import Rules, signatures
from ..language.converters import Converter
from ..language.definitions import Rewrite
from ..language.problems import Problem
from ..language.rules import Document
from ..language.specs.parsing import Entry
from ..lowering.skeleton import flow
from ..validate import Oracle
from .building import Example, build_example
from .checking import Subject, subjects
from .rewrites import LEAST_SQNR, Untried, check_rewrite, plain_example
from .stress import Rounds
from .variants import simpler, varied

_DRAWS_PER_VALID = 10
_MOST_SHRINKS = 200
_MOST_SECONDS = 30  # for one node
_IN_WORKER: list[Rules] = []


def fuzz_rules(
    rules: Rules,
    count: int,
    only: Collection[str] = (),
    seed: int = 0,
    progress: Callable[[str], None] = lambda _: None,
) -> tuple[list[str], Counter[str]]:
    """Tries up to `count` valid nodes on each rule. Gives each rule's first failure, and how the draws ended."""
    findings, tally, judge = [], Counter[str](), _Judge(rules, only)
    try:
        for position, subject in enumerate(subjects(rules, only)):
            signature = signatures.signature(subject.name, subject.converter.until) if subject.converter else None
            if subject.converter and not signature:
                continue  # a private op: nothing knows its results
            progress(f"fuzzing {subject.name}")
            random, known, tried = Random(f"{seed} {subject.name}"), _seeds(rules, subject), 0
            seen = set(map(repr, known))
            for _ in range(count * _DRAWS_PER_VALID):
                entry = random.choice(known)
                for _ in range(random.randint(1, 3)):
                    entry = varied(entry, None if "graph" in entry else signature, random)
                if repr(entry) in seen:
                    continue
                seen.add(repr(entry))
                verdict, _ = judge(position, entry)
                tally[verdict] += 1
                if verdict == "wrong":
                    findings.append(str(_shrunk(judge, position, subject, entry)))
                elif verdict == "right":
                    known.append(entry)
                if verdict == "wrong" or (tried := tried + (verdict != "invalid")) == count:
                    break
    finally:
        judge.close()
    return findings, tally


def _seeds(rules: Rules, subject: Subject) -> list[Entry]:
    if isinstance(subject.body, Rewrite):
        return list(subject.body.examples) or [plain_example(rules, subject.body)]
    assert subject.converter is not None
    signature = subject.converter.newest
    stated = {output.name for output in signature.outputs} - {formal.name for formal in signature.inputs}
    plain = {p.name: ["f32[2, 3]"] * 2 if p.is_variadic else "f32[2, 3]" for p in signature.inputs if not p.is_optional}
    return [{name: x for name, x in entry.items() if name not in stated} for entry in subject.body.examples] or [plain]


def _shrunk(judge: "_Judge", position: int, subject: Subject, entry: Entry) -> Problem:
    for _ in range(_MOST_SHRINKS):
        smaller = next((x for x in simpler(entry) if x != entry and judge(position, x)[0] == "wrong"), None)
        if smaller is None:
            break
        entry = smaller
    why = "\n".join(line.strip() for line in judge(position, entry)[1].splitlines())
    return Problem.at(subject.body.at, f"fuzzing breaks `{subject.name}`\n{why}\nadd this example: - {flow(entry)}")


class _Judge:
    """Tries examples in another process, since an invalid node can crash ONNX Runtime."""

    def __init__(self, rules: Rules, only: Collection[str]) -> None:
        self.packs, self.only = rules.packs, list(only)
        self.pool: ProcessPoolExecutor | None = None

    def __call__(self, position: int, entry: Entry) -> tuple[str, str]:
        self.pool = self.pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, (self.packs,))
        try:
            return self.pool.submit(_verdict, self.only, position, entry).result()
        except BrokenExecutor:
            self.close()
            return "crashed", ""

    def close(self) -> None:
        if self.pool:
            self.pool.shutdown(cancel_futures=True)
        self.pool = None


def _start(packs: list[list[Document]]) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # crashes are counted, and their last words would only alarm
    _IN_WORKER.append(Rules(packs))


def _verdict(only: list[str], position: int, entry: Entry) -> tuple[str, str]:
    """One of invalid, refused, right and wrong, and the message."""
    (rules,) = _IN_WORKER
    faulthandler.dump_traceback_later(_MOST_SECONDS, exit=True)  # a random loop may never end
    _, body, converter = subjects(rules, only)[position]
    try:
        if isinstance(body, Rewrite):
            check_rewrite(rules, body, entry)
        elif converter:
            example = _valid_example(converter, entry)
            convert(example.model, rules=rules, shapes=example.empty_shapes, data=example.data, min_sqnr=LEAST_SQNR)
    except Rounds:
        pass  # the examples have warned of it
    except Untried:
        return "invalid", ""
    except UnsupportedError:
        return "refused", ""
    except Exception as error:  # a fault in convkit itself is a finding too
        return "wrong", str(error) if isinstance(error, ConvkitError) else repr(error)
    return "right", ""


def _valid_example(converter: Converter, entry: Entry) -> Example:
    try:
        example = build_example(converter, entry)
        onnx.shape_inference.infer_shapes(example.model, check_type=True, strict_mode=True)
        oracle = Oracle(Model(example.model))
        oracle.run(example.data)
    except Exception:  # onnx and ONNX Runtime turn a node down in many ways
        raise Untried from None
    if oracle.is_stepwise or not converter.since <= entry.get("opset", converter.since) <= converter.until:
        raise Untried  # onnx.reference answers for nodes that are not valid, too
    return example
