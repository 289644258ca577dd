"""What users would write instead: frozen DINOv2-S and logistic regression. python benchmarks/script.py FOLDER"""

import sys
import time
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from torchvision import transforms as T

paths = sorted(path for path in Path(sys.argv[1]).resolve().rglob("*") if path.suffix in (".jpg", ".png"))
domains = np.array([path.relative_to(Path(sys.argv[1]).resolve()).parts[0] for path in paths])
labels = np.array([path.parent.name for path in paths])
model = timm.create_model("vit_small_patch14_dinov2.lvd142m", pretrained=True, num_classes=0, img_size=224).eval()
prepare = T.Compose([T.Resize((224, 224)), T.ToTensor(), T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))])
with torch.inference_mode():
    batches = (paths[start : start + 8] for start in range(0, len(paths), 8))
    x = np.concatenate([model(torch.stack([prepare(Image.open(p).convert("RGB")) for p in b])) for b in batches])
print(f"feature pass: {time.process_time():.0f} s of CPU")
print("domain,accuracy,balanced")
for held_out in np.unique(domains):
    head = LogisticRegression(max_iter=1000).fit(x[domains != held_out], labels[domains != held_out])
    truth, predicted = labels[domains == held_out], head.predict(x[domains == held_out])
    print(f"{held_out},{np.mean(truth == predicted)},{balanced_accuracy_score(truth, predicted)}")
