"""What auto adds to a model from elsewhere: a ResNet-18 that a plain PyTorch loop trains on PACS without sketch.

python benchmarks/adopted.py runs/adopted
"""

import sys
from pathlib import Path

import plain
import timm
import torch
from common import PACS, SOURCES, print_hardware, process

SIZE = 112


def main() -> None:
    print_hardware()
    torch.manual_seed(0)
    (out := Path(sys.argv[1])).mkdir(parents=True)
    images = torch.utils.data.ConcatDataset([plain.image_folder(PACS / name, SIZE, flip=0.5) for name in SOURCES])
    loader = torch.utils.data.DataLoader(images, 32, shuffle=True)
    model = timm.create_model("resnet18.tv_in1k", pretrained=True, num_classes=7)
    optimizer = torch.optim.SGD(model.parameters(), 3e-3, momentum=0.9)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(loader))
    for x, labels in loader:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()
        schedule.step()
    torch.save(model.state_dict(), out / "mine.pth")
    fold = ("--dataset", PACS, "--out", out, "--test-domain", "sketch")
    process("train.py", *fold, "--adopt", out / "mine.pth", "--backbone", "resnet18", "--image-size", SIZE, quiet=False)
    process("extract_stats.py", *fold)
    process("tta.py", *fold, "--mode", "plain", "auto", quiet=False)


if __name__ == "__main__":
    main()
