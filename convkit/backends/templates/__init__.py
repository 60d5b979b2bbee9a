"""Writes the files that a pack's own templates give, from the command sequence."""

from collections.abc import Mapping

from ...compilation import Backend, Compilation
from ...language.specs.targets import Target
from ...options import Options


class TemplateBackend(Backend):
    def __init__(self, target: Target) -> None:
        from .sandbox import PackTemplate

        # They are read now, so that a mistake in one shows before the conversion.
        self.templates = {x: PackTemplate(target.template_folders[x], name) for x, name in target.templates.items()}
        self.suffixes = list(self.templates)

    @classmethod
    def chosen(cls, options: Options, flags: Mapping[str, object]) -> Backend | None:
        return cls(options.target) if options.target.templates else None

    def write(self, compilation: Compilation) -> None:
        from .context import template_context

        context = template_context(compilation)
        for suffix, template in self.templates.items():
            template.write(context, compilation.files[suffix])
