import mezzo
import numpy
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from torch import nn


class Net(nn.Module):
    def __init__(self, gain):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.wide, self.norm = nn.Linear(8, 16), nn.Linear(16, 16), nn.LayerNorm(16)
        self.up.weight.data *= gain
        self.wide.weight.data *= gain

    def forward(self, x, shift):
        return self.norm(self.wide(self.up(x + shift).relu()))


def batch(rows=4):
    return {"x": torch.randn(rows, 8), "shift": torch.randn(rows, 8)}


def test_an_overflow_is_named_and_repaired(tmp_path):
    # Before that, the evaluator ignores a norm's stash_type, and its squares overflow.
    pytest.importorskip("onnx", "1.24")
    mezzo.testing.assert_fp16_safe(Net(1), tuple(batch().values()))
    model = Net(1000)
    with pytest.raises(AssertionError, match="in wide"):
        mezzo.testing.assert_fp16_safe(model, batch())
    assert model.training

    result = mezzo.convert(model, [batch(), batch(6)], tmp_path / "half.onnx")
    assert result.fp16_share == 100 and "wide" in [change.layer for change in result.rescaled]
    arrays = {name: tensor.numpy() for name, tensor in batch(5).items()}
    (output,) = ReferenceEvaluator(onnx.load(tmp_path / "half.onnx")).run(None, arrays)
    numpy.testing.assert_allclose(
        output, model(*map(torch.tensor, arrays.values())).detach(), atol=0.02, equal_nan=False
    )
    mezzo.testing.assert_fp16_safe(tmp_path / "half.onnx", arrays)
    with pytest.raises(ValueError, match="shift"):
        mezzo.testing.assert_fp16_safe(tmp_path / "half.onnx", {"x": arrays["x"]})
    with pytest.raises(mezzo.Inaccurate):
        mezzo.convert(model, batch(), tmp_path / "none.onnx", tolerance=1e-7)
    assert not (tmp_path / "none.onnx").exists()
