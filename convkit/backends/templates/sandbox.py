"""Runs a pack's template: with no Python, no file but the pack's other templates, and a limit on its work."""

import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.exceptions import SecurityError
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ...errors import RuleError
from .names import as_json, string_literal

MOST_STEPS = 50_000_000  # turns of loops and repeated items; a call counts as several
MOST_CHARACTERS = 2**29
_CALL_STEPS, _MOST_BITS = 20, 4096


class PackTemplate:
    def __init__(self, folder: str, name: str) -> None:
        self.loader = _Loader(Path(folder))
        self.environment, self.file = _Sandbox(self.loader), Path(folder, name)
        with self._located():
            self.template = self.environment.get_template(str(name))

    def write(self, context: Mapping[str, object], output: Path) -> None:
        written = 0
        with output.open("w", encoding="utf-8", newline="\n") as text, self._located():
            for piece in self.template.generate(context):
                if (written := written + text.write(piece)) > MOST_CHARACTERS:
                    raise SecurityError(f"it gives more than {MOST_CHARACTERS:,} characters")

    @contextmanager
    def _located(self) -> Iterator[None]:
        """A template's expressions can raise any error. Jinja puts its lines into the traceback."""
        try:
            yield
        except OSError as error:
            if not isinstance(error, jinja2.TemplateError):
                raise
            raise RuleError(f"the template {self.file} fails: {error}") from None
        except Exception as error:
            frames = [x for x in traceback.extract_tb(error.__traceback__) if x.filename in self.loader.read]
            place = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else self.file
            cause = error.message if isinstance(error, jinja2.TemplateError) else str(error) or type(error).__name__
            raise RuleError(f"the template {place} fails: {cause}") from None


class _Loader(jinja2.BaseLoader):
    def __init__(self, folder: Path) -> None:
        self.folder, self.read = folder, set[str]()

    def get_source(self, environment: jinja2.Environment, template: str) -> tuple[str, str, Callable[[], bool]]:
        file = (self.folder / template).resolve()
        if file.suffix != ".j2" or not file.is_relative_to(self.folder.resolve()):
            raise SecurityError(f"`{template}` is not a .j2 file in or below {self.folder}")
        if not file.is_file():
            raise jinja2.TemplateNotFound(template, f"there is no file {file}")
        self.read.add(str(file))
        try:
            return file.read_text("utf-8-sig"), str(file), lambda: True
        except OSError as error:
            raise jinja2.TemplateError(f"{file} cannot be read: {error.strerror}") from None


class _CountingGenerator(CodeGenerator):
    def visit_For(self, node: nodes.For, frame: Frame) -> None:
        node.iter = nodes.Filter(node.iter, "_counted", [], [], None, None, lineno=node.lineno)
        node.iter.set_environment(self.environment)
        super().visit_For(node, frame)

    def pull_dependencies(self, body: Iterable[nodes.Node]) -> None:
        super().pull_dependencies([*body, nodes.Filter(None, "_counted", [], [], None, None)])


class _Sandbox(ImmutableSandboxedEnvironment):
    code_generator_class = _CountingGenerator
    intercepted_binops = frozenset(["*", "**"])

    def __init__(self, loader: _Loader) -> None:
        super().__init__(
            loader=loader,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            keep_trailing_newline=True,
            optimized=False,
        )
        self.steps_left = MOST_STEPS
        self.filters |= {"c_string": string_literal, "tojson": as_json, "_counted": self._counted}
        del self.filters["random"], self.globals["lipsum"]  # the same model gives the same files

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        self._spend(_CALL_STEPS)
        return super().call(context, function, *arguments, **keywords)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MOST_BITS:
                raise SecurityError(f"a number would have more than {_MOST_BITS} bits")
        for items, times in ((left, right), (right, left)):
            if isinstance(items, Sized) and isinstance(times, int):
                self._spend(len(items) * max(times, 0))
        return super().call_binop(context, operator, left, right)

    def _counted(self, items: Iterable[object]) -> Iterator[object]:
        for item in items:
            self._spend(1)
            yield item

    def _spend(self, steps: int) -> None:
        self.steps_left -= steps
        if self.steps_left < 0:
            raise SecurityError(f"it takes more than {MOST_STEPS:,} steps")
