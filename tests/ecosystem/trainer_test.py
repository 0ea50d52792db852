"""mezzo.Trainer on real networks against PyTorch, and the programs of docs/python.md."""

import re
import subprocess
import sys
from pathlib import Path

import mezzo
import peft
import pytest
import timm
import torch
import transformers
from torch import nn, optim
from torch.nn import functional

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "tests/python"))
from twins import train_both  # noqa: E402


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def with_groups(kind, lr, **options):
    def make_optimizer(model):
        vectors = [parameter for parameter in model.parameters() if parameter.dim() < 2]
        matrices = [parameter for parameter in model.parameters() if parameter.dim() >= 2]
        optimizer = kind(
            [{"params": matrices, "weight_decay": 0.05}, {"params": vectors, "lr": 2 * lr}],
            lr,
            weight_decay=0,
            **options,
        )
        return optimizer, optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)

    return make_optimizer


# With Adam's usual epsilon, an element whose gradient is 0 but for rounding moves at full speed.
ADAMW = with_groups(optim.AdamW, 1e-4, eps=1e-5)
SGD = with_groups(optim.SGD, 0.01, momentum=0.9)


def pictures(side, labels):
    return [(torch.randn(4, 3, side, side), torch.randint(10, (4, *labels))) for _ in range(10)]


def test_a_resnet():
    model = timm.create_model("resnet18", num_classes=10, act_layer="gelu", replace_stem_pool=True)
    train_both(model, nn.CrossEntropyLoss(), SGD, pictures(64, ()))


def test_a_swin():
    model = timm.create_model("swin_tiny_patch4_window7_224", num_classes=10, drop_path_rate=0, depths=(2, 2, 2, 1))
    train_both(model, nn.CrossEntropyLoss(label_smoothing=0.1), ADAMW, pictures(224, ()))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def block(before, after):
            return nn.Sequential(nn.Conv2d(before, after, 3, padding=1, bias=False), nn.BatchNorm2d(after), nn.SiLU())

        self.down = nn.ModuleList([block(3, 16), block(16, 32), block(32, 64)])
        self.up = nn.ModuleList([block(64, 32), block(48, 16)])
        self.enlarge, self.head = nn.ConvTranspose2d(64, 32, 2, 2, bias=False), nn.Conv2d(16, 10, 1)

    def forward(self, x):
        large = self.down[0](x)
        middle = self.down[1](functional.max_pool2d(large, 2))
        small = self.down[2](functional.avg_pool2d(middle, 2))
        x = self.up[0](torch.cat([self.enlarge(small), middle], 1))
        return self.head(self.up[1](torch.cat([functional.interpolate(x, scale_factor=2, mode="bilinear"), large], 1)))


def test_a_unet():
    train_both(UNet(), nn.CrossEntropyLoss(), SGD, pictures(32, (32, 32)))


def weights(*shape):
    return torch.linspace(0.5, 2, torch.Size(shape).numel()).reshape(shape)


# Of outputs [4, 6, 8, 8] and targets like them, from 0 to 1.
LOSSES = {
    "soft labels": lambda y, t: functional.cross_entropy(y, t.softmax(1), weights(6), label_smoothing=0.1),
    "smoothed sum": lambda y, t: functional.cross_entropy(y, t.argmax(1), reduction="sum", label_smoothing=0.1) / 99,
    "weighted": lambda y, t: functional.cross_entropy(y, t.argmax(1), weights(6), ignore_index=2),
    "nll": lambda y, t: functional.nll_loss(y.log_softmax(1), t.argmax(1), weights(6), reduction="none").mean(),
    "logits": lambda y, t: functional.binary_cross_entropy_with_logits(y, t, weights(8), pos_weight=weights(6, 1, 1)),
    "probabilities": lambda y, t: functional.binary_cross_entropy(y.sigmoid(), t),
    "l1": functional.l1_loss,
    "smooth l1": lambda y, t: functional.smooth_l1_loss(y, t, beta=0.3),
    "huber": lambda y, t: functional.huber_loss(y, t, delta=0.4),
    "kl": lambda y, t: functional.kl_div(y.log_softmax(1), t.softmax(1), reduction="batchmean"),
    "cosine": lambda y, t: functional.cosine_similarity(y, t).mean(),
    "triplet": lambda y, t: functional.triplet_margin_loss(y.flatten(1), t.flatten(1), t.flip(0).flatten(1)),
    "focal": lambda y, t: -((1 - y.softmax(1)) ** 2 * y.log_softmax(1)).gather(1, t.argmax(1, True)).mean(),
    "dice": lambda y, t: 1 - (y.softmax(1) * functional.one_hot(t.argmax(1), 6).movedim(3, 1)).sum() / t.sum(),
    "straight through": lambda y, t: functional.mse_loss(y + (y.round() - y).detach(), t),
    "data": lambda y, t: functional.mse_loss(y * y.data, t),
    "statistics": lambda y, t: (
        y.std(1) + y.var(1, unbiased=False) + y.logsumexp(1) + y.amax(1) + y.norm(dim=1)
    ).mean(),
    "clamped": lambda y, t: (y.clamp(-0.1, 0.2) * t + y.masked_fill(t > 0.5, 0).clamp_min(0)).mean(),
}
LAYERS = {
    "instance norm": lambda: nn.InstanceNorm2d(6, affine=True),
    "untracked norm": lambda: nn.BatchNorm2d(6, track_running_stats=False),
    "plain norm": lambda: nn.BatchNorm2d(6, affine=False, momentum=0.3),
    "shared": lambda: nn.Sequential(*[nn.Conv2d(6, 6, 1), nn.Tanh(), nn.LayerNorm(8)] * 2),
    "group norm": lambda: nn.GroupNorm(2, 6),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Conv2d(6, 6, 3, padding=1, padding_mode="reflect")),
    "pools": lambda: nn.Sequential(nn.AvgPool2d(3, 2, 1, count_include_pad=False), nn.Upsample(8, mode="bicubic")),
    "activations": lambda: nn.Sequential(nn.PReLU(6), nn.Mish(), nn.Softplus(2), nn.Hardtanh(0, 0.6), nn.ELU(0.5)),
    "encoder": lambda: nn.Sequential(
        nn.Flatten(2), nn.TransformerEncoderLayer(64, 2, 32, 0, batch_first=True), nn.Unflatten(2, (8, 8))
    ),
}


@pytest.mark.parametrize("name", [*LOSSES, *LAYERS])
def test_losses_and_layers(name):
    model = nn.Sequential(nn.Conv2d(3, 6, 1, bias=False), LAYERS.get(name, nn.Identity)())
    batches = [(torch.randn(4, 3, 8, 8), torch.rand(4, 6, 8, 8)) for _ in range(4)]
    train_both(model, LOSSES.get(name, functional.mse_loss), with_groups(optim.SGD, 0.1), batches)


def texts(lengths, labels):
    rows = [
        torch.randint(1, 1000, (4, length)) * (torch.arange(length) < torch.tensor([[length], [9], [5], [12]]))
        for length in lengths
    ]
    return [{"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels(ids)} for ids in rows]


def test_a_bert():
    no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    model = transformers.BertForSequenceClassification.from_pretrained("google-bert/bert-base-uncased", **no_dropout)
    # Softmax cancels a key's bias, so its gradient is nothing but rounding.
    for layer in model.bert.encoder.layer:
        layer.attention.self.key.bias.requires_grad_(False)
    batches = texts([16, 16, 24, 20, 16, 31, 16, 16, 20, 18], lambda ids: ids[:, 0] % 2)
    train_both(model.train(), None, with_groups(optim.AdamW, 2e-5, eps=1e-5), batches)


def test_a_llama_whose_adapters_peft_loads(tmp_path):
    def build():
        torch.manual_seed(0)
        sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
        config = transformers.LlamaConfig(vocab_size=1000, num_key_value_heads=2, tie_word_embeddings=True, **sizes)
        return transformers.LlamaForCausalLM(config)

    batches = texts([16] * 10, lambda ids: ids.masked_fill(ids == 0, -100))
    train_both(build(), None, ADAMW, batches)
    model = build()
    trainer = mezzo.Trainer(model, None, optim.AdamW(model.parameters(), 0.01), lora=mezzo.Lora())
    for batch in batches:
        trainer.step(batch)
    trainer.save_adapters(tmp_path)
    trainer.update_model()
    ids = batches[0]["input_ids"]
    expected = model(ids).logits
    assert not torch.allclose(build()(ids).logits, expected, atol=0.01)
    torch.testing.assert_close(
        peft.PeftModel.from_pretrained(build(), tmp_path)(ids).logits, expected, atol=1e-4, rtol=0
    )
    torch.testing.assert_close(trainer.predict(ids).logits, expected, atol=0.01, rtol=0)


@pytest.mark.parametrize(
    "program", re.findall(r"```python\n(import .*?)```", (ROOT / "docs/python.md").read_text(), re.S), ids=lambda _: ""
)
def test_the_manual(program, tmp_path):
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
