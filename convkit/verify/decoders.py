"""Compares a file with a fixed KV cache, or a .litertlm bundle, with the decoder that it was converted from."""

from collections.abc import Mapping, Sequence

import numpy as np

from ..arguments import Samples
from ..decoders.fixed_cache import LOGITS, TOKENS
from ..decoders.judge import CROSS_ATTENTION, DECODE, Judge, Run, call, fed
from ..decoders.roles import Roles
from ..decoders.source import Arrays, SourceDecoder
from ..decoders.texts import TextMaker
from ..errors import ValidationError
from ..fidelity.tokens import TokenAgreement
from ..frontend.graphs import Port
from ..frontend.model_folder import ModelFolder
from ..frontend.reader import Model
from .programs import Program

_TEXT_TOKENS = 256
DECODED_TOKENS = {"numpy": 24, "litert": 128}  # by runtime; a step on numpy reads all weights again


def agreement(
    model: Model,
    ports: Sequence[Port],
    programs: Mapping[str, Program],
    data: Samples | None,
    folder: ModelFolder,
    decoded: int,
) -> TokenAgreement:
    """Prefills the start of a text with each of the signatures, and decodes the rest token by token."""
    roles, inputs = Roles.of(model, ports, {}, folder.head_size), programs[DECODE].graph.named_inputs
    if (cache := roles.caches[0]).name not in inputs:
        raise ValidationError(f"`{DECODE}` has no input `{cache.name}`, which `{cache.past.name}` would become")
    context = int(inputs[cache.name].shape[cache.axis])
    for cache in roles.caches:
        if cache.name not in inputs or list(inputs[cache.name].shape) != cache.shape(context):
            raise ValidationError(f"`{cache.past.name}` needs an input `{cache.name}` of shape {cache.shape(context)}")
    judge, result = Judge(SourceDecoder(model, roles), context), TokenAgreement()
    [text, *_] = TextMaker(judge.source, folder, context).texts(data, _TEXT_TOKENS, 0).judged
    reference = judge.reference(text, in_steps=not judge.takes_chunks(text))
    judge.source.oracle.release()
    feeds, position = {**reference.others, **judge.buffers()}, 0
    if CROSS_ATTENTION in programs:
        feeds |= _runner(programs[CROSS_ATTENTION])(feeds)
    lengths = {
        key: int(x.graph.named_inputs[TOKENS].shape[1]) for key, x in programs.items() if key.startswith("prefill")
    }
    for key in sorted(lengths, key=lengths.__getitem__):
        if (end := position + lengths[key]) <= len(text.tokens) * 2 // 3:
            feeds |= _runner(programs[key])(feeds | call(text.tokens[position:end], position))
            position = end
    for i in range(position, min(position + decoded, len(text.tokens))):
        feeds |= _runner(programs[DECODE])(feeds | call(text.tokens[i : i + 1], i))
        if feeds[LOGITS].size != reference.logits[i].size:
            raise ValidationError(
                f"there are {feeds[LOGITS].size} logits, and the source has {reference.logits[i].size}"
            )
        result.add(feeds[LOGITS], reference.logits[i])
    return result


def _runner(program: Program) -> Run:
    def run(feeds: Arrays) -> Arrays:
        results = program.run([np.ascontiguousarray(x) for x in fed(program.graph, feeds)], (), 0)
        return {name: results[x] for name, x in program.graph.named_outputs.items()}

    return run
