"""What auto adds to a model from elsewhere: a ResNet-18 that a plain PyTorch loop trains on PACS without sketch.

python benchmarks/adopted.py runs/adopted
"""

import sys
from pathlib import Path

import plain
import timm
import torch
from common import PACS, SOURCES, print_hardware, run_script

IMAGE_SIZE = 112


def train_plainly() -> torch.nn.Module:
    """Train for one epoch, as a user's own script would."""
    parts = [plain.image_folder(PACS / domain, IMAGE_SIZE, flip=0.5) for domain in SOURCES]
    loader = torch.utils.data.DataLoader(torch.utils.data.ConcatDataset(parts), batch_size=32, shuffle=True)
    model = timm.create_model("resnet18.tv_in1k", pretrained=True, num_classes=7)
    optimizer = torch.optim.SGD(model.parameters(), lr=3e-3, momentum=0.9)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(loader))
    for x, labels in loader:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        schedule.step()
    return model


def main() -> None:
    print_hardware()
    torch.manual_seed(0)
    out = Path(sys.argv[1])
    out.mkdir(parents=True)
    weights = out / "mine.pth"
    torch.save(train_plainly().state_dict(), weights)

    fold = ("--dataset", PACS, "--out", out, "--test-domain", "sketch")
    run_script("train.py", *fold, "--adopt", weights, "--backbone", "resnet18", "--image-size", IMAGE_SIZE, quiet=False)
    run_script("extract_stats.py", *fold)
    run_script("tta.py", *fold, "--mode", "plain", "auto", quiet=False)


if __name__ == "__main__":
    main()
