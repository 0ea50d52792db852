"""Holds the first ten steps of the GAN and of the diffusion model against PyTorch.   usage: generative.py GENERATIVE"""

import math
import subprocess
import sys
import tempfile

import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as f


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.start = nn.Linear(32, 7 * 7 * 32, bias=False)
        self.norm1, self.norm2 = nn.BatchNorm2d(32), nn.BatchNorm2d(16)
        self.conv1, self.conv2 = nn.Conv2d(32, 16, 3, padding=1, bias=False), nn.Conv2d(16, 1, 3, padding=1)

    def forward(self, noise):
        x = self.norm1(self.start(noise).view(-1, 7, 7, 32).permute(0, 3, 1, 2).contiguous()).relu()
        x = self.norm2(self.conv1(f.interpolate(x, scale_factor=2))).relu()
        return self.conv2(f.interpolate(x, scale_factor=2)).tanh()


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 16, 4, 2, 1), nn.Conv2d(16, 32, 4, 2, 1)
        self.norm, self.head = nn.GroupNorm(4, 32), nn.Linear(7 * 7 * 32, 1)

    def forward(self, images):
        features = f.silu(self.norm(self.conv2(f.leaky_relu(self.conv1(images), 0.2)).contiguous()))
        return self.head(features.permute(0, 2, 3, 1).flatten(1))


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.start = nn.Embedding(32, 256), nn.Linear(784, 256)
        self.block = nn.Sequential(nn.LayerNorm(256), nn.Linear(256, 512), nn.SiLU(), nn.Linear(512, 256))
        self.end = nn.Sequential(nn.LayerNorm(256), nn.SiLU(), nn.Linear(256, 784), nn.Tanh())

    def forward(self, noisy, levels):
        hidden = self.start(noisy) + self.embed(levels)
        return self.end(hidden + self.block(hidden + self.embed(levels)))


def take_step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


with tempfile.TemporaryDirectory() as folder:
    subprocess.run([sys.argv[1], folder], check=True)
    start, end, given = (load_file(f"{folder}/{name}.safetensors") for name in ("start", "end", "inputs"))
inputs = (given[str(i)] for i in range(len(given)))
models = {"generator": Generator(), "critic": Critic(), "denoiser": Denoiser()}
for name, model in models.items():
    model.load_state_dict({key: start[f"{name}/{key}"] for key in model.state_dict()})
generator, critic, denoiser = models.values()
of_generator, of_critic = (torch.optim.Adam(each.parameters(), 2e-3, (0.5, 0.99)) for each in (generator, critic))
of_denoiser = torch.optim.AdamW(denoiser.parameters(), 3e-3)

for _ in range(10):
    clean = next(inputs)
    real = clean.view(-1, 1, 28, 28).clone().requires_grad_()
    of_real = critic(real)
    penalty = torch.autograd.grad(of_real.sum(), real, create_graph=True)[0].square().sum() / len(real)
    of_fake = critic(generator(next(inputs)).detach())
    take_step(of_critic, f.softplus(-of_real).mean() + f.softplus(of_fake).mean() + penalty / 2)
    take_step(of_generator, f.softplus(-critic(generator(next(inputs)))).mean())
    levels = next(inputs)
    angle = (levels + 1) * math.pi / 64
    noisy = clean * angle.cos() + next(inputs) * angle.sin()
    take_step(of_denoiser, f.mse_loss(denoiser(noisy, levels.flatten().long()), clean))

worst = 0.0
for name, model in models.items():
    for key, theirs in model.state_dict().items():
        if theirs.is_floating_point():
            error = float((end[f"{name}/{key}"] - theirs).norm() / (theirs - start[f"{name}/{key}"]).norm())
            assert error < 0.01, f"{name}/{key} is off by {error} of its change"
            worst = max(worst, error)
print(f"ten steps of the GAN and of the diffusion model: no tensor is off by more than {worst:.1g} of its change")
