"""The backbones that need no other library. Kept free of torch, for --help."""

# name: (blocks per stage, width of stage 0, bottleneck blocks)
BACKBONES = {
    "resnet18": ((2, 2, 2, 2), 64, False),
    "resnet34": ((3, 4, 6, 3), 64, False),
    "resnet50": ((3, 4, 6, 3), 64, True),
    "resnet101": ((3, 4, 23, 3), 64, True),
    "tiny": ((1, 1, 1, 1), 16, False),  # for the demo; no pretrained weights exist
}
