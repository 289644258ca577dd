"""Every method and mode on this machine's best device, against the CPU. It needs no data and no weights.

python benchmarks/agreement.py
"""

import io
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from common import generate_pacs, print_hardware

from styledg import extract_stats, hooks, train, tta
from styledg.adapt import modes
from styledg.runtime import devices
from styledg.training import assembly

TOLERANCE = 0.02  # in a probability, and as a share of a step's gradient
MODES = [name.replace("style", "single_1") for name in modes.registered()] + modes.ELEVEN
RECIPE = train.PRESETS["demo"]


def gradient_of_a_step(name: str, device: torch.device) -> torch.Tensor:
    """The weights, the batch and the method's draws all come from the CPU's generator."""
    torch.manual_seed(0)
    kind = hooks.METHODS[name]
    model = assembly.make_model(RECIPE, 3, device).train()
    method = (kind(p=1) if hasattr(kind, "p") else kind()).attach(model)
    method.domains = torch.arange(12) % 2
    x = torch.randn(12, 3, 96, 96).to(device)
    method.loss(model, x, torch.arange(12, device=device) % 3, F.cross_entropy).backward()
    return torch.cat([parameter.grad.flatten().cpu() for parameter in model.parameters()])


def differences_of_methods(device: torch.device) -> dict[str, float]:
    found = {}
    for name in hooks.METHODS:
        ours = gradient_of_a_step(name, device)
        on_cpu = gradient_of_a_step(name, torch.device("cpu"))
        found[name] = float((ours - on_cpu).norm() / on_cpu.norm())
    return found


def differences_of_modes(device: torch.device, scratch: Path) -> dict[str, float]:
    fold = ["--dataset", str(generate_pacs(scratch, 42)), "--out", str(scratch / "runs"), "--preset", "demo"]
    fold += ["--test-domain", "sketch"]
    for stage in (train, extract_stats):
        stage.main(stage.get_parser().parse_args([*fold, "--device", str(device)]))
    probs = []
    for name in (str(device), "cpu"):
        flags = ["--device", name, "--precision", "fp32", "--overwrite", "--mode", *MODES]
        tta.main(tta.get_parser().parse_args([*fold, *flags]))
        probs.append({path.stem: np.load(path)["probs"] for path in scratch.glob("runs/**/tta/*.npz")})
    return {mode: float(np.abs(probs[0][mode] - probs[1][mode]).max()) for mode in sorted(probs[0])}


def main() -> None:
    print_hardware()
    device = devices.pick(None)
    torch.backends.cudnn.allow_tf32 = False
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        differences = {"methods": differences_of_methods(device), "modes": differences_of_modes(device, Path(scratch))}
    for kind, found in differences.items():
        print(f"{kind} on {device} against the CPU: {', '.join(f'{name} {gap:.1g}' for name, gap in found.items())}")
    if differing := [name for found in differences.values() for name, gap in found.items() if not gap <= TOLERANCE]:
        sys.exit(f"error: these differ by more than {TOLERANCE}: {', '.join(differing)}")


if __name__ == "__main__":
    main()
