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

root = Path(sys.argv[1]).resolve()
paths = sorted(path for path in root.rglob("*") if path.suffix in (".jpg", ".png"))
domains = np.array([path.relative_to(root).parts[0] for path in paths])
labels = np.array([path.parent.name for path in paths])

model = timm.create_model("vit_small_patch14_dinov2.lvd142m", pretrained=True, num_classes=0, img_size=224).eval()
prepare = T.Compose([T.Resize((224, 224)), T.ToTensor(), T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))])
batches = []
with torch.inference_mode():
    for start in range(0, len(paths), 8):
        images = [prepare(Image.open(path).convert("RGB")) for path in paths[start : start + 8]]
        batches.append(model(torch.stack(images)))
    features = np.concatenate(batches)
print(f"feature pass: {time.process_time():.0f} s of CPU")

print("domain,accuracy,balanced")
for held_out in np.unique(domains):
    is_target = domains == held_out
    head = LogisticRegression(max_iter=1000).fit(features[~is_target], labels[~is_target])
    truth = labels[is_target]
    predicted = head.predict(features[is_target])
    print(f"{held_out},{np.mean(truth == predicted)},{balanced_accuracy_score(truth, predicted)}")
