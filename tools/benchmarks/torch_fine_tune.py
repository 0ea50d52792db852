"""PyTorch, following examples/configs/flowers_resnet18.textproto in FP32. Prints the top-1 accuracy.

usage: torch_fine_tune.py FOLDER WEIGHTS SEED
"""

import math
import sys

import torch
import torchvision
from safetensors.torch import load_file
from torch.nn import functional
from torch.utils.data import DataLoader
from torchvision import transforms

EPOCHS = 10
BATCH = 32


def fine_tune(folder: str, weights: str) -> float:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    finish = [transforms.ToTensor(), transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])]
    augment = [transforms.RandomResizedCrop(224, (0.35, 1)), transforms.RandomHorizontalFlip()]
    centre = [transforms.Resize(256), transforms.CenterCrop(224)]
    train = torchvision.datasets.ImageFolder(f"{folder}/train", transforms.Compose(augment + finish))
    validation = torchvision.datasets.ImageFolder(f"{folder}/val", transforms.Compose(centre + finish))

    model = torchvision.models.resnet18()
    model.load_state_dict(load_file(weights))
    model.fc = torch.nn.Linear(model.fc.in_features, len(train.classes))
    model.to(device, memory_format=torch.channels_last)
    steps = EPOCHS * (len(train) // BATCH)
    warmup = round(0.2 * steps)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda i: (i + 1) / warmup if i < warmup else (1 + math.cos(math.pi * (i - warmup) / (steps - warmup))) / 2,
    )
    for _ in range(EPOCHS):
        for images, labels in DataLoader(train, BATCH, shuffle=True, drop_last=True):
            optimizer.zero_grad()
            functional.cross_entropy(model(images.to(device)), labels.to(device), label_smoothing=0.1).backward()
            optimizer.step()
            schedule.step()

    model.eval()
    with torch.no_grad():
        right = sum(int((model(x.to(device)).argmax(1).cpu() == y).sum()) for x, y in DataLoader(validation, BATCH))
    return 100 * right / len(validation)


if __name__ == "__main__":
    torch.manual_seed(int(sys.argv[3]))
    print(f"top-1 {fine_tune(sys.argv[1], sys.argv[2]):.1f}%")
