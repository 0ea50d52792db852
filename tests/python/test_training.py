import copy
import logging

import mezzo
import pytest
import torch
from torch import nn, optim
from torch.nn import functional
from twins import assert_alike, train_both


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def convnet():
    layers = [
        nn.Conv2d(3, 8, 3, bias=False),
        nn.BatchNorm2d(8),
        nn.GELU(),
        nn.Conv2d(8, 8, 3, 2, bias=False),
        nn.BatchNorm2d(8),
    ]
    return nn.Sequential(*layers, nn.SiLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))


def images(*sizes):
    return [(torch.randn(size, 3, 10, 10), torch.randint(5, (size,))) for size in sizes]


def test_sgd_with_groups_a_cycle_frozen_parts_and_short_batches():
    def make_optimizer(model):
        groups = [{"params": model[:3].parameters(), "weight_decay": 0.1}, {"params": model[3:].parameters()}]
        optimizer = optim.SGD(groups, momentum=0.9, nesterov=True)
        return optimizer, optim.lr_scheduler.OneCycleLR(optimizer, [0.3, 0.1], total_steps=12)

    model = convnet()
    model[1].weight.requires_grad_(False)
    model[4].eval()
    loss = nn.CrossEntropyLoss(torch.rand(5) + 0.5, label_smoothing=0.2, ignore_index=3)
    trainer, twin, _ = train_both(model, loss, make_optimizer, images(*[8] * 7, 5, 8, 3), clip_norm=0.5)
    x, y = images(4)[0]
    torch.testing.assert_close(trainer.predict(x), twin.eval()(x), atol=1e-4, rtol=0)
    assert trainer.evaluate(x, y) == pytest.approx(loss(twin(x), y).item(), abs=1e-4)
    assert trainer.status().steps == 10


class Tagger(nn.Module):
    """It has a tied weight, a part under no_grad, a branch on the length, and its own loss."""

    def __init__(self):
        super().__init__()
        self.words, self.mix, self.head = nn.Embedding(20, 8, padding_idx=0), nn.Linear(8, 8), nn.Linear(8, 20)
        self.head.weight = self.words.weight
        self.gain = nn.Parameter(torch.ones(8))

    def forward(self, ids, labels=None, *, scale=1.0):
        x = self.words(ids) * scale
        with torch.no_grad():
            shift = self.mix(x).mean(1, keepdim=True)
        logits = self.head(torch.tanh(self.mix(x) + shift) * (self.gain if ids.size(1) % 2 else -self.gain))
        return {"logits": logits, "loss": functional.cross_entropy(logits.transpose(1, 2), labels)}


@pytest.mark.parametrize("kind", [optim.Adam, optim.AdamW])
def test_adam_with_its_state_keywords_and_varying_lengths(kind):
    def make_optimizer(model):
        optimizer = kind(model.parameters(), 0.01, (0.8, 0.9), weight_decay=0.1)
        return optimizer, optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    rows = [torch.randint(20, (3, length)) for length in ([5, 7, 5, 9, 7, 6] * 4 if kind is optim.Adam else [5] * 24)]
    batches = [{"ids": ids, "labels": ids, "scale": 0.5} for ids in rows]
    model = Tagger()
    _, twin, (theirs, ours) = train_both(model, None, make_optimizer, batches, warm_steps=4, accumulate=2)
    for parameter, other in zip(model.parameters(), twin.parameters(), strict=True):
        for key, value in theirs.state[other].items():
            assert_alike(ours.state[parameter][key], value, 0, key, 1e-3)


def test_the_model_stays_as_it_was_and_a_run_resumes(tmp_path):
    first = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1)).eval()
    second, before = copy.deepcopy(first), copy.deepcopy(first.state_dict())
    trainers = [mezzo.Trainer(own, functional.mse_loss, optim.AdamW(own.parameters())) for own in (first, second)]
    batches = [(torch.randn(8, 4), torch.randn(8, 1)) for _ in range(12)]
    for number, (x, y) in enumerate(batches):
        trainers[0].step(x, y)
        if number == 8:
            trainers[0].save(tmp_path / "run.safetensors")
    torch.testing.assert_close(first.state_dict(), before, atol=0, rtol=0)
    assert not any(layer.training for layer in first.modules())
    trainers[1].load(tmp_path / "run.safetensors")
    assert trainers[1].status().steps == 9
    for x, y in batches[9:]:
        trainers[1].step(x, y)
    for trainer in trainers:
        trainer.update_model()
    assert not torch.equal(first[0].weight, before["0.weight"])
    torch.testing.assert_close(
        [*first.parameters(), first[1].running_var], [*second.parameters(), second[1].running_var], atol=0, rtol=0
    )


class Squaring(nn.Module):
    def forward(self, x):
        return torch.tanh(x * x)


def test_an_overflow_heals_and_bad_data_is_skipped_and_both_are_logged(caplog):
    model = nn.Sequential(nn.Linear(4, 4), Squaring(), nn.Linear(4, 1))
    trainer = mezzo.Trainer(model, functional.mse_loss, optim.SGD(model.parameters(), 1e-3))
    with caplog.at_level(logging.INFO, "mezzo"):
        for size in [1] * 8 + [5000, float("nan"), 1]:
            x = torch.full((2, 4), float(size))
            trainer.step(x, torch.zeros(2, 1))
            x.fill_(float("inf"))
        trainer.update_model()
    assert "step 9 overflowed FP16; from now on it runs 1" in caplog.text
    assert "step 10 was skipped" in caplog.text and "holds NaN" in caplog.text
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    with pytest.raises(mezzo.Diverged, match="holds NaN"):
        for _ in range(200):
            trainer.step(torch.full((2, 4), float("nan")), torch.zeros(2, 1))


def test_lora_trains_adapters_and_merges_them(tmp_path):
    model = nn.Sequential(nn.Linear(4, 16), nn.LayerNorm(16), nn.Linear(16, 2))
    before = copy.deepcopy(model.state_dict())
    lora = mezzo.Lora(rank=2, targets=["0"], modules_to_save=["2"])
    trainer = mezzo.Trainer(
        model, functional.mse_loss, optim.AdamW(model.parameters(), 0.01), precision="bf16", lora=lora
    )
    x, y = torch.randn(8, 4), torch.randn(8, 2)
    at_first = trainer.evaluate(x, y)
    for _ in range(20):
        trainer.step(x, y)
    trainer.save_adapters(tmp_path)
    trainer.update_model()
    assert functional.mse_loss(model(x), y).item() == pytest.approx(trainer.evaluate(x, y), abs=0.02)
    assert trainer.evaluate(x, y) < at_first / 2
    assert {name for name, old in before.items() if not torch.equal(old, model.state_dict()[name])} == {
        "0.weight",
        "2.weight",
        "2.bias",
    }
    assert torch.linalg.matrix_rank(model[0].weight - before["0.weight"], atol=1e-5) == 2
    assert (tmp_path / "adapter_model.safetensors").exists()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
@pytest.mark.parametrize("has_own_stream", [False, True])
def test_a_batch_on_the_gpu_is_read_in_its_streams_order(has_own_stream):
    batches = images(*[8] * 8)
    start = convnet()

    def trained(feed):
        model = copy.deepcopy(start)
        trainer = mezzo.Trainer(model, nn.CrossEntropyLoss(), optim.SGD(model.parameters(), 0.1), precision="fp32")
        feed(trainer)
        trainer.update_model()
        return model.state_dict()

    def from_one_buffer(trainer):
        on_gpu = [(x.cuda(), y.cuda()) for x, y in batches]
        x, y = map(torch.zeros_like, on_gpu[0])
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream() if has_own_stream else None):
            for images, labels in on_gpu:
                torch.cuda._sleep(20_000_000)
                trainer.step(x.copy_(images), y.copy_(labels))
                x.fill_(float("nan"))

    expected = trained(lambda trainer: [trainer.step(*batch) for batch in batches])
    for name, ours in trained(from_one_buffer).items():
        assert_alike(ours, expected[name], start.state_dict()[name], name, 1e-3)
