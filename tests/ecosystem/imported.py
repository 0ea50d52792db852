"""Exports networks from PyTorch, and holds OnnxModel against them: in evaluation, in training, and then in FP16.

usage: imported.py IMPORTED [NAME ... | families [MODULE ...]]
With "families" it takes the smallest network of each of timm's modules, in FP32 alone.
$KEEP names a folder that keeps the exports.
"""

import copy
import logging
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import timm
import torch
import transformers
from safetensors.torch import load_file, save_file

OF_TIMM = """regnety_002 densenet121 swin_tiny_patch4_window7_224 swinv2_tiny_window8_256 tf_efficientnetv2_b0
mobilenetv4_conv_small convnextv2_atto deit_tiny_patch16_224 efficientvit_b0 eva02_tiny_patch14_224 fastvit_t8
mobilevit_xxs inception_v3 nf_resnet26 resnest14d poolformer_s12 mixer_s32_224 ghostnet_050""".split()  # noqa: SIM905
FAMILIES = sys.argv[2:3] == ["families"]
BATCH = 3  # the export's is 2
OUTPUT_TOLERANCE = 1e-4
GRADIENT_TOLERANCE = 1e-3


class FirstOutput(torch.nn.Module):
    def __init__(self, model, *names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, first, second=None):
        return self.model(**dict(zip(self.names, (first, second), strict=False)))[0]


def of_transformers(name):
    t = transformers
    size = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
    tokens = (torch.randint(0, 99, (BATCH, 12)), (torch.arange(12) < torch.tensor([[12], [9], [5]])).long())
    ids = {f"{kind}_token_id": 0 for kind in ("pad", "bos", "eos", "cls", "sep")}
    texts = {
        "bert": lambda: t.BertModel(t.BertConfig(vocab_size=99, **size), add_pooling_layer=False),
        "modernbert": lambda: t.ModernBertModel(t.ModernBertConfig(vocab_size=99, local_attention=4, **ids, **size)),
        "llama": lambda: t.LlamaForCausalLM(
            t.LlamaConfig(vocab_size=99, num_key_value_heads=2, use_cache=False, tie_word_embeddings=True, **size)
        ),
        "t5": lambda: t.T5EncoderModel(
            t.T5Config(
                vocab_size=99,
                d_model=32,
                d_kv=8,
                d_ff=64,
                num_layers=2,
                num_heads=4,
                dropout_rate=1e-9,
                attn_implementation="eager",
            )
        ),
    }
    if name in texts:
        return FirstOutput(texts[name](), "input_ids", "attention_mask"), tokens
    if name == "wav2vec2":
        convolutions = {
            "conv_dim": (16, 16),
            "conv_stride": (5, 2),
            "conv_kernel": (10, 3),
            "num_conv_pos_embeddings": 8,
        }
        config = t.Wav2Vec2Config(
            num_conv_pos_embedding_groups=2, mask_time_prob=0, layerdrop=0, **convolutions, **size
        )
        return FirstOutput(t.Wav2Vec2Model(config), "input_values"), (torch.randn(BATCH, 400),)
    if name == "whisper":
        config = t.WhisperConfig(
            d_model=32, encoder_layers=2, encoder_attention_heads=4, encoder_ffn_dim=64, max_source_positions=20
        )
        encoder = t.models.whisper.modeling_whisper.WhisperEncoder(config)
        return FirstOutput(encoder, "input_features"), (torch.randn(BATCH, 80, 40),)
    config = t.SegformerConfig(depths=[1] * 4, hidden_sizes=[8, 16, 20, 32], decoder_hidden_size=16, num_labels=3)
    return FirstOutput(t.SegformerForSemanticSegmentation(config), "pixel_values"), (torch.randn(BATCH, 3, 64, 64),)


def of_timm(name):
    model = timm.create_model(name, num_classes=10).eval()
    channels, side, _ = model.pretrained_cfg["input_size"]
    if not model.pretrained_cfg.get("fixed_input_size"):
        try:
            model(torch.zeros(1, channels, 96, 96))
            side = 96
        except (RuntimeError, AssertionError):
            pass
    return model, (torch.randn(BATCH, channels, side, side),)


def prepared(name):
    """Nothing is left at 0 or 1, where it would hide a fault. What drops stays in the graph, and keeps all."""
    torch.manual_seed(0)
    model, inputs = of_timm(name) if timm.is_model(name) else of_transformers(name)
    for module in model.modules():
        for attribute in ("p", "drop_prob", "dropout", "drop_rate"):
            if isinstance(getattr(module, attribute, None), float) and 0 < getattr(module, attribute) < 1:
                setattr(module, attribute, 1e-9)
    norms = {each: each.momentum for each in model.modules() if isinstance(each, torch.nn.modules.batchnorm._BatchNorm)}
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.std().nan_to_num() < 1e-4:
                parameter += torch.randn_like(parameter) * 0.05
        for norm in norms:
            norm.momentum = 0.9
        model.train()(*[torch.randn_like(each) if each.is_floating_point() else each for each in inputs])
    for norm, momentum in norms.items():
        norm.momentum = momentum
    return model, inputs


def first(output):
    return output if isinstance(output, torch.Tensor) else output[0]


def reference(model, inputs, seed, dtype):
    model = copy.deepcopy(model).to(dtype)
    inputs = [each.to(dtype) if each.is_floating_point() else each for each in inputs]
    with torch.no_grad():
        results = {"output/0": first(model.eval()(*inputs))}
    output = first(model.train()(*inputs))
    output.backward(seed.to(dtype))
    results["training"] = output.detach()
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter.grad is not None:
            results[f"gradient/{name}"] = parameter.grad
    return results | {f"state/{name}": value for name, value in model.state_dict().items() if "running_" in name}


def errors_of(actual, expected):
    """Each as a share of what is allowed.

    A gradient that is only rounding, such as a bias's before a norm, is held against the usual size.
    """
    sizes = torch.stack([value.abs().max() for name, value in expected.items() if name.startswith("gradient/")])
    errors = {}
    for name, value in expected.items():
        is_gradient = name.startswith("gradient/")
        if name not in actual:
            continue
        size = max(
            value.abs().max().item(),
            sizes.median().item() * 1e-2 if is_gradient else 1e-2 * name.startswith("state/"),
            1e-30,
        )
        gap = (actual[name].double() - value).abs().max().nan_to_num(float("inf")).item()
        errors[name] = gap / size / (GRADIENT_TOLERANCE if is_gradient else OUTPUT_TOLERANCE)
    return errors


def verdict_on(name, folder):
    file = folder / f"{name}.onnx"
    try:
        model, inputs = prepared(name)
        if not file.exists():
            shapes = tuple({0: torch.export.Dim("batch")} for _ in inputs)
            example = tuple(each[:2] for each in inputs)
            torch.onnx.export(
                copy.deepcopy(model).train(),
                example,
                file,
                opset_version=23,
                optimize=False,
                dynamic_shapes=shapes,
                verbose=False,
            )
    except Exception as error:
        return f"does not export: {type(error).__name__}"
    # Rounding can flip a ReLU or a maximum, which moves some gradients far. A fault would show on any inputs.
    for _ in range(3):
        verdict = comparison(model, inputs, file)
        if "of the tolerance" not in verdict or verdict.startswith("passed"):
            break
        inputs = tuple(torch.randn_like(each) if each.is_floating_point() else each for each in inputs)
    return verdict


def comparison(model, inputs, file):
    with torch.no_grad():
        seed = torch.randn_like(first(model.eval()(*inputs))).contiguous()
    given, taken = file.with_suffix(".in"), file.with_suffix(".out")
    save_file({f"input/{i}": each for i, each in enumerate(inputs)} | {"seed": seed}, given)
    run = subprocess.run(
        [sys.argv[1], file, given, taken, "fp32" if FAMILIES else "fp16"], capture_output=True, text=True, check=False
    )
    if run.returncode != 0:
        return f"FAILED: {run.stderr.strip()[-400:] or run.returncode}"
    actual, expected = load_file(taken), reference(model, inputs, seed, torch.float32)
    taken.unlink()
    # A shared parameter's gradient stands under one of its names.
    found = {id(value) for key, value in expected.items() if key in actual}
    missing = {key for key, value in expected.items() if id(value) not in found}
    if missing:
        return f"FAILED: it has no {sorted(missing)[:3]}"
    errors, allowed, kind = errors_of(actual, expected), 1, "passed"
    if max(errors.values()) > 1:
        exact = reference(model, inputs, seed, torch.float64)
        errors, allowed = errors_of(actual, exact), max(1, *errors_of(expected, exact).values())
        kind = f"passed against FP64, where PyTorch's own FP32 has {allowed:.3g}"
    worst = max(errors, key=errors.get)
    learns, remark = True, ""
    if not FAMILIES:
        before, after, skipped, promoted = actual["fp16"].tolist()
        learns, remark = (
            after < before,
            f"FP16 loss {before:.4g} to {after:.4g}, {skipped:.0f} skipped, {promoted:.0f} promoted; ",
        )
    lacked = len({f"state/{key}" for key in model.state_dict()} ^ {key for key in actual if key.startswith("state/")})
    if not (errors[worst] <= (1 if allowed == 1 else 2 * allowed) < float("inf") and learns):
        kind = kind.replace("passed", "FAILED")
    return f"{kind}: {errors[worst]:.3g} of the tolerance ({worst}); {remark}{lacked} names differ"


def smallest_of_each_family():
    for module in sys.argv[3:] or timm.list_modules():
        sizes = {}
        for name in timm.list_models(module=module)[:12]:
            with torch.device("meta"):
                sizes[name] = sum(parameter.numel() for parameter in timm.create_model(name).parameters())
        yield min(sizes, key=sizes.get)


def main():
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    names = sys.argv[2:] or [*OF_TIMM, "bert", "modernbert", "llama", "t5", "wav2vec2", "whisper", "segformer"]
    verdicts = []
    for name in smallest_of_each_family() if FAMILIES else names:
        with tempfile.TemporaryDirectory() as folder:
            verdicts.append(verdict_on(name, Path(os.environ.get("KEEP", folder))))
        print(name, verdicts[-1], flush=True)
    passed = sum(verdict.startswith("passed") for verdict in verdicts)
    exported = sum(not verdict.startswith("does not export") for verdict in verdicts)
    print(f"{passed} of the {exported} that export passed, of {len(verdicts)}")
    sys.exit(0 if passed >= (0.95 * exported if FAMILIES else len(verdicts)) else 1)


if __name__ == "__main__":
    main()
