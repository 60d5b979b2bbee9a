"""The token sequences that a decoder is calibrated and judged on: the user's, or what the source itself generates."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..arguments import Samples
from ..errors import ModelError
from ..frontend.graphs import Port
from ..frontend.model_folder import ModelFolder, read_text
from ..ir import NUMPY_TYPES, Array, Graph, Tensor
from ..programs import samples_of
from ..samples.folders import is_text_file
from .fixed_cache import for_one_sequence
from .source import Arrays, SourceDecoder

_LONGEST_TEXT, _FEWEST_TOKENS = 512, 16
_SHORTEST_GENERATED, _MOST_AT_ONCE = 24, 64  # a step costs little more for many sequences than for one
_SOURCE_SAMPLES, _PIECE = 8, 12
_MOST_ENCODED, _MADE_UP_SIZE = 32, 16
_CHARACTERS_PER_TOKEN = 8  # more than any language takes, so that enough of a long file is read


class Text(NamedTuple):
    tokens: Array
    others: Arrays  # what else the first step takes, such as an encoder's hidden states


class Texts(NamedTuple):
    judged: list[Text]
    calibration: list[Text]
    kind: str  # for the summary


def made_up(ports: Iterable[Port]) -> dict[str, Array]:
    """Noise for floats, and ones for the rest, which are valid ids and masks."""
    random, arrays = np.random.default_rng(0), {}
    for port in for_one_sequence(ports):
        shape, dtype = [n if isinstance(n, int) else _MADE_UP_SIZE for n in port.shape or ()], str(port.dtype)
        arrays[port.name] = (random.normal(size=shape) if dtype[0] == "f" else np.ones(shape)).astype(
            NUMPY_TYPES[dtype]
        )
    return arrays


class TextMaker:
    def __init__(self, source: SourceDecoder, folder: ModelFolder, context: int) -> None:
        self.source, self.folder, self.longest = source, folder, min(context, _LONGEST_TEXT)
        self.random, self._first = np.random.default_rng(0), np.zeros(0, np.int64)  # what each text starts with

    def texts(self, data: Samples | None, judged: int, calibrated: int) -> Texts:
        """About that many tokens for each purpose. No token serves both."""
        total = judged + calibrated
        if self.source.first_inputs:
            if is_text_file(data):
                name = self.source.first_inputs[0].name
                raise ModelError(f"the decoder also takes `{name}`, so --data needs arrays for that, and not text")
            kind = "that the source generated" + (", from random inputs" if data is None else "")
            return _split(list(self._answers(data, total)), judged / total, kind)
        if data is None:
            tokens, kind = (
                self._generated(total),
                "that the source generated; other text may diverge more, which --data shows",
            )
        else:
            tokens, kind = self._read(data, total), "of --data"
        border = len(tokens) * judged // total
        return Texts(self._cut(tokens[:border]), self._cut(tokens[border:]), kind)

    def check_tokenizer(self) -> None:
        """Added tokens may lie beyond the vocabulary, as a text model's image token does."""
        tokenizer = self.folder.tokenizer
        vocabulary = self.source.run(np.zeros((1, 1), np.int64), {}).logits.shape[-1]
        if tokenizer.get_vocab_size(with_added_tokens=False) > vocabulary:
            raise ModelError(
                f"{self.folder.tokenizer_file} has {tokenizer.get_vocab_size()} tokens, and the model's vocabulary has "
                f"only {vocabulary}; pass --tokenizer with the folder of this model's own tokenizer"
            )

    def _cut(self, tokens: Array) -> list[Text]:
        parts = np.array_split(tokens, -(-len(tokens) // self.longest)) if len(tokens) else []
        # A model that was trained with a start token does badly without it.
        return [Text(np.concatenate([self._first, part[len(self._first) :]]), {}) for part in parts]

    def _generated(self, total: int) -> Array:
        """Several short texts, one after another, as in training."""
        rows = min(-(-total // _SHORTEST_GENERATED), _MOST_AT_ONCE)
        length, start = min(-(-total // rows), self.longest), np.full(rows, self.folder.start_token or 0)
        batches = [start] if self.source.roles.takes_batches else start[:, None]
        self._first = start[:1]
        return np.concatenate([self.source.generate(x, {}, length, self.random).ravel() for x in batches])[:total]

    def _read(self, data: Samples, total: int) -> Array:
        if isinstance(data, Path) and is_text_file(data):
            self.check_tokenizer()
            text, tokenizer = read_text(data), self.folder.tokenizer
            self._first = np.array(tokenizer.encode("").ids[:1], np.int64)
            tokens = np.array(tokenizer.encode(_spread(text, total), add_special_tokens=False).ids, np.int64)
        else:
            roles = self.source.roles
            samples = list(self._samples(data, [roles.tokens], [roles.mask, *roles.positions]))
            tokens = np.concatenate([x[roles.tokens.name].ravel() for x in samples])
            if roles.mask and all(roles.mask.name in x for x in samples):
                tokens = tokens[np.concatenate([x[roles.mask.name].ravel() for x in samples]) > 0]
        if len(np.unique(tokens)) < _FEWEST_TOKENS:
            raise ModelError(f"--data has only {len(np.unique(tokens))} different tokens; pass some pages of text")
        return tokens[:total]

    def _answers(self, data: Samples | None, total: int) -> Iterator[Text]:
        """What the source says about each sample of its other inputs."""
        ports, start = self.source.first_inputs, np.array([self.folder.start_token or 0])
        samples = (
            list(itertools.islice(self._samples(data, ports), _MOST_ENCODED)) if data is not None else [made_up(ports)]
        )
        count = max(len(samples), 2, total // self.longest)
        length = min(max(total // count, _SHORTEST_GENERATED), self.longest)
        for others in itertools.islice(itertools.cycle(samples), count):
            [tokens] = self.source.generate(start, others, length, self.random)
            ends = np.flatnonzero(np.isin(tokens, self.folder.stop_tokens))
            yield Text(tokens[: next((end + 1 for end in ends if end >= 4), None)], others)

    def _samples(self, data: Samples, ports: list[Port], optional: Iterable[Port | None] = ()) -> Iterator[Arrays]:
        inputs = {x.name: Tensor(str(x.dtype), x.shape or ()) for x in for_one_sequence(ports)}
        known = {x.name: Tensor(str(x.dtype), x.shape or ()) for x in optional if x}
        for sample in samples_of(data, Graph.between(inputs, known)):
            yield sample.feeds | sample.expected


def source_samples(source: SourceDecoder, folder: ModelFolder) -> list[Arrays]:
    """Inputs for a decoder that keeps its own signature: pieces of generated text, each with the cache before it."""
    [text] = TextMaker(source, folder, _LONGEST_TEXT).texts(None, _SOURCE_SAMPLES * _PIECE, 0).judged
    samples, past = list[Arrays](), None
    for piece in text.tokens.reshape(_SOURCE_SAMPLES, 1, _PIECE):
        samples.append(source.feeds(piece, {}, past))
        past = source.run(piece, {}, past).past
    source.oracle.release()
    return samples


def _spread(text: str, tokens: int) -> str:
    """Of a long text, passages from all over it."""
    passages, wanted = 16, tokens * _CHARACTERS_PER_TOKEN
    if len(text) <= wanted:
        return text
    return "\n\n".join(text[i * len(text) // passages :][: wanted // passages] for i in range(passages))


def _split(texts: list[Text], share: float, kind: str) -> Texts:
    border = max(round(len(texts) * share), 1)
    return Texts(texts[:border], texts[border:], kind)
