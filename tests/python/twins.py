"""Trains a model in PyTorch and a copy of it in Mezzo, and compares them tensor by tensor."""

import copy

import mezzo
import torch


def assert_alike(ours, theirs, start, name, tolerance):
    """Against how far the tensor has moved, since that is what training decides."""
    moved = (theirs.double() - start).norm()
    error = (ours.double() - theirs).norm()
    assert error <= tolerance * moved + 1e-6 * theirs.double().norm(), (
        f"{name} is off by {error / moved:.2g} of its way"
    )


def train_both(
    model, loss_function, make_optimizer, batches, *, warm_steps=0, clip_norm=0, accumulate=1, tolerance=1e-3
):
    """`make_optimizer(model)` gives an optimizer and a scheduler. PyTorch takes the first `warm_steps` of both."""
    start = copy.deepcopy(model.state_dict())
    twin = copy.deepcopy(model)
    optimizers = []
    for own in (twin, model):
        optimizer, scheduler = make_optimizer(own)
        optimizers.append(optimizer)
        trainer = mezzo.Trainer(
            own, loss_function, optimizer, precision="fp32", clip_norm=clip_norm, accumulate=accumulate
        )
        for number, batch in enumerate(batches, 1):
            if own is model and number > warm_steps:
                trainer.step(**batch) if isinstance(batch, dict) else trainer.step(*batch)
            else:
                loss = loss_function(own(*batch[:-1]), batch[-1]) if loss_function else own(**batch)["loss"]
                (loss / accumulate).backward()
                if number % accumulate == 0:
                    torch.nn.utils.clip_grad_norm_(own.parameters(), clip_norm or float("inf"))
                    optimizer.step()
                    optimizer.zero_grad()
            if number % accumulate == 0:
                scheduler.step()
    trainer.update_model()
    for name, theirs in twin.state_dict().items():
        assert_alike(model.state_dict()[name], theirs, start[name], name, tolerance)
    return trainer, twin, optimizers
