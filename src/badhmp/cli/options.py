"""The options that commands share."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

_DATA_HELP = "builtin (synthetic), cmu (downloaded once), or a motion file, directory or archive."

Data = Annotated[str, Option("--data", metavar="DATA", help=_DATA_HELP)]
DataArgument = Annotated[str, Argument(metavar="DATA", help=_DATA_HELP)]
OutputDirectory = Annotated[Path, Option(metavar="DIR", help="The output directory.")]
Model = Annotated[str, Option(help="ltd, hri, simlpe, a plug-in, or package.module:factory.")]
Weights = Annotated[
    Path | None,
    Option(metavar="FILE", help="The weights of a factory's module: safetensors or a PyTorch file."),
]
Description = Annotated[
    Path | None,
    Option(metavar="FILE", help="A JSON description of what a factory's module takes and returns."),
]
DataDescription = Annotated[
    Path | None,
    Option(
        metavar="FILE", help="A model's JSON description. Recordings get its frame rate and window length."
    ),
]
Preset = Annotated[str, Option(help="quick (small), paper (as published) or best (badhmp's tuned recipe).")]
Attack = Annotated[
    str, Option(help="badhmp, rigid, varied, recording, still, TRIGGER+TARGET[+cover][+takes], or a plug-in.")
]
Source = Annotated[
    Path | None,
    Option(
        metavar="FILE", help="A file whose first window is the source. [default: a test window of walking]"
    ),
]
TargetSource = Annotated[Path | None, Option(metavar="FILE", help="A separate source file for the target.")]
_GROUP_SPECS = "head, a group of the skeleton file, subtree:JOINT (the joints below JOINT) or joints:A,B"
Limb = Annotated[
    str,
    Option(
        metavar="SPEC",
        help=f"The joints of the trigger: left_arm, right_arm, left_leg, right_leg, {_GROUP_SPECS}.",
    ),
]
Groups = Annotated[
    list[str] | None,
    Option(
        metavar="SPEC",
        help=f"A joint group to examine in addition to the limbs: {_GROUP_SPECS}. Can be repeated.",
    ),
]
Ratio = Annotated[
    float, Option(help="The fraction of training windows (in takes, of frames) to poison, from 0 to 1.")
]
Epochs = Annotated[float | None, Option(help="Train for this many epochs instead of the preset's length.")]
Steps = Annotated[int | None, Option(help="Train for this many steps instead of the preset's length.")]
LearningRate = Annotated[float | None, Option(help="Overrides the preset's learning rate.")]
Validation = Annotated[
    bool, Option("--validation", help="Hold out the validation takes and evaluate on them, for tuning.")
]
Seed = Annotated[int, Option(help="The seed of every random number generator.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Precision = Annotated[str, Option(help="The data type of the hidden layers: auto, float32 or bfloat16.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace existing output.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object on standard output.")]
NpzOutput = Annotated[Path, Option(metavar="FILE.npz", help="The output file.")]
AnyModel = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help=(
            "A checkpoint (badhmp's or the authors'), an .onnx file, package.module:factory, a plug-in, "
            "or zero-velocity."
        ),
    ),
]
_DATA_REQUIRED_HELP = "Required unless MODEL was trained on builtin."
TestData = Annotated[str | None, Option("--data", metavar="DATA", help=f"{_DATA_HELP} {_DATA_REQUIRED_HELP}")]
TrustedData = Annotated[
    str | None,
    Option("--data", metavar="DATA", help=f"Motion that you trust: {_DATA_HELP} {_DATA_REQUIRED_HELP}"),
]
FindingsDirectory = Annotated[
    Path | None, Option(metavar="DIR", help="The output directory for the findings and the report.")
]
Seeds = Annotated[int, Option(help="The number of seeds to run. Each samples a source.")]
Ray = Annotated[str | None, Option(metavar="ADDRESS", help="Run the jobs on this Ray cluster.")]

_LOAD_OPTIONS: dict[str, Any] = {
    "units": Annotated[
        str | None, Option(help="The length unit of your files: mm, cm, dm, m, in, ft, cmu, or mm per unit.")
    ],
    "up": Annotated[
        str | None,
        Option(
            metavar="AXIS",
            help="The up axis of your files: y, z, -y, ... Append :left-handed to mirror them.",
        ),
    ],
    "fps": Annotated[float | None, Option(help="The frame rate of your files.")],
    "skeleton": Annotated[
        str | None,
        Option(
            metavar="FILE",
            help="A skeleton file, an .asf, or a joint order: coco, h36m17, kinect, mediapipe, smpl, smpl22.",
        ),
    ],
    "offsets": Annotated[Path | None, Option(metavar="FILE", help="SMPL's joint offsets, for AMASS files.")],
    "history": Annotated[int | None, Option(help="Observed frames in a window of your data. [default: 50]")],
    "future": Annotated[int | None, Option(help="Forecast frames in a window of your data. [default: 25]")],
}


def add_load_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace `**load_keywords` in the signature that Typer reads by one option for each keyword."""
    signature = inspect.signature(command)
    *parameters, _ = signature.parameters.values()
    parameters += [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in _LOAD_OPTIONS.items()
    ]
    vars(command)["__signature__"] = signature.replace(parameters=parameters)
    return command
