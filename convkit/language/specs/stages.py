"""The stages that a rewrite can name. docs/language.md says what each is for."""

from typing import NamedTuple


class Stage(NamedTuple):
    name: str
    is_optional: bool = True  # its rewrites only improve the model, and stand in for nothing that the target lacks
    follows_legalization: bool = False  # so its rewrites may emit only what the runtime takes
    walks_backward: bool = False  # from the outputs, to move ops toward the inputs
    rewrites_sizes: bool = False  # also the ops that compute sizes at run time
    finite_math: bool = False  # an infinite input may give NaN


CACHE = Stage("cache", finite_math=True)
SIMPLIFY = Stage("simplify")
LEGALIZE = Stage("legalize", is_optional=False, rewrites_sizes=True)
REFUSED = Stage("refused", is_optional=False)
INTEGER = Stage("integer", is_optional=False)
FINISH = Stage("finish", follows_legalization=True)
RESTRUCTURE = Stage("restructure", follows_legalization=True)
NARROW = Stage("narrow", follows_legalization=True, walks_backward=True)
TUNE = Stage("tune", follows_legalization=True)
STAGES = {
    stage.name: stage for stage in (CACHE, SIMPLIFY, LEGALIZE, REFUSED, INTEGER, FINISH, RESTRUCTURE, NARROW, TUNE)
}
