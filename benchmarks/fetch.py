"""Downloads or exports the twelve models of the zoo."""

import subprocess
import sys
from fnmatch import fnmatch

import zoo
from environments import WORK, environment

REQUIREMENTS = ["torch==2.14.1", "torchvision==0.29.1", "timm", "transformers", "onnxscript", "scikit-image"]
REQUIREMENTS += ["piper-tts"]  # reads the samples of speech


def models(options):
    """The paths of the chosen models. Those of the zoo are fetched if they are missing."""

    def is_chosen(name):
        wanted, unwanted = ([fnmatch(name, glob) for glob in globs] for globs in (options.only or ["*"], options.skip))
        return any(wanted) and not any(unwanted)

    folder = options.models or WORK / "models"
    known = [*zoo.MODELS, *(name for name in zoo.UNTUNED if name in (options.only or ()))]
    names = list(filter(is_chosen, [path.stem for path in folder.glob("*.onnx")] if options.models else known))
    if not names:
        sys.exit(f"no model in {folder} is chosen")
    if not options.models and (missing := [name for name in names if not (folder / f"{name}.json").exists()]):
        python = environment("torch", REQUIREMENTS) / "python"
        subprocess.run([python, zoo.__file__, folder, *missing], check=True, stdout=sys.stderr)
    return [folder / f"{name}.onnx" for name in sorted(names)]


def run(options):
    paths = models(options)
    print(f"\n{len(paths)} models are in {paths[0].parent}")
