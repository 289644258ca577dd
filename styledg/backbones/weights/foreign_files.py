"""Checkpoints that cannot be read as they are: telling their kind, and how to convert them. No file runs code here."""

import argparse
import zipfile
from collections.abc import Mapping
from itertools import product
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from styledg.runtime import files
from styledg.runtime.errors import UserError, some

OLD_FORMAT_MARK = b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"  # the pickled number with which torch's old files begin
SAVE = "torch.save({}, 'weights.pth')"


def _plain_data_types() -> list[Any]:
    """What trainers save beside the weights: their flags, paths, and NumPy's numbers and arrays."""
    builders = {"scalar": np.float64(0).__reduce__()[0], "_reconstruct": np.zeros(1).__reduce__()[0]}
    of_numpy_1 = [(builder, f"numpy.core.multiarray.{name}") for name, builder in builders.items()]
    number_types = {type(np.dtype(code)) for code in "?bhilqBHILQefdU"}
    kinds = product(("pathlib", "pathlib._local"), ("PosixPath", "WindowsPath", "PurePosixPath", "PureWindowsPath"))
    paths = [(PurePath, f"{module}.{kind}") for module, kind in kinds]
    return [argparse.Namespace, *builders.values(), *of_numpy_1, np.ndarray, np.dtype, *number_types, *paths]


def read(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        if file.read(len(OLD_FORMAT_MARK)) == OLD_FORMAT_MARK:
            loaded = f"torch.load({str(path)!r}, weights_only=False)"
            raise UserError(
                f"{path} is in the format of torch before 1.6, which is not read here, since it can run code.\n"
                f"If you trust it, convert it in Python: {SAVE.format(loaded)}"
            )
    fix = f"Save its tensors alone: {SAVE.format('model.state_dict()')}"
    with torch.serialization.safe_globals(_plain_data_types()):
        try:
            return files.read_pth(path, [], fix)
        except UserError:
            _refuse_whole_model(path)
            if kinds := _other_objects(path):
                raise UserError(
                    f"{path} holds a {some(kinds)}, which is not read, since it can run code. {fix}"
                ) from None
            raise


def _other_objects(path: Path) -> list[str]:
    try:
        return torch.serialization.get_unsafe_globals_in_checkpoint(path)
    except Exception:  # The file is damaged, which the caller then says.
        return []


def _refuse_whole_model(path: Path) -> None:
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        pickled = b"".join(archive.read(name) for name in names if name.endswith("data.pkl"))
    if any("/code/" in name for name in names):
        kind, loaded = "a TorchScript model", f"torch.jit.load({str(path)!r})"
    elif b"fastai." in pickled:
        kind, loaded = "an exported fastai learner", f"fastai.learner.load_learner({str(path)!r}).model"
    elif b"torch.nn.modules" in pickled:
        kind, loaded = "a whole pickled model", f"torch.load({str(path)!r}, weights_only=False)"
    else:
        return
    raise UserError(
        f"{path} is {kind}, which is not read here, since it can run code.\n"
        f"If you trust it, convert it in Python: {SAVE.format(f'{loaded}.state_dict()')}"
    )


def refuse_other_libraries(state: Mapping[str, Any], path: Path) -> None:
    """fastai and MONAI give the tensors of common networks other names."""
    loaded = f"s = torch.load({str(path)!r})"
    if any(key.endswith("class_layers.out.weight") for key in state):
        renamed = "{k.replace('.layers.', '.').replace('class_layers.out', 'classifier'): v for k, v in s.items()}"
        raise UserError(
            f"{path} is a DenseNet of MONAI's, whose tensors have other names than torchvision's.\n"
            f"Convert it in Python: {loaded}; {SAVE.format(renamed)}"
        )
    keys = {key.removeprefix("model.") for key in state}
    if "0.0.weight" in keys and any(key.startswith("1.") for key in keys):
        body = "{n[int(k[2])] + k[3:]: v for k, v in s.get('model', s).items() if k[0] == '0'}"
        names = "n = 'conv1 bn1 - - layer1 layer2 layer3 layer4'.split()"
        raise UserError(
            f"{path} is a fastai learner. Its head has two layers, so it cannot be adopted, but a new head can be "
            f"trained on its body.\nFor a ResNet, convert it in Python: {loaded}; {names}; {SAVE.format(body)}"
        )
