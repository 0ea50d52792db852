"""Real models from the Hub, each as an ONNX file with batches of inputs."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import transformers
from PIL import Image

Batch = dict[str, torch.Tensor]

SENTENCES = [
    "translate English to German: The house at the end of the road has stood empty for years.",
    "Is it going to rain tomorrow?",
    "summarize: Prices rose by 3.4% in March, the bank said on Tuesday, mostly for food and fuel.",
    "def area(r): return 3.14159 * r ** 2",
    "She closed the book, turned off the lamp, and listened to the wind in the chimney.",
    "Answer yes or no: can a penguin fly?",
    "The committee will meet again in the autumn to discuss the bridge and its cost.",
    "Water boils at a lower temperature on a mountain.",
]


def texts(name: str, _: Path) -> list[Batch]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    pairs = [tokenizer(SENTENCES[i : i + 2], padding=True, return_tensors="pt") for i in range(0, len(SENTENCES), 2)]
    return [{key: pair[key] for key in ("input_ids", "attention_mask")} for pair in pairs]


def pictures(_: str, photos: Path) -> list[Batch]:
    files = sorted(photos.rglob("*.jpg"))
    chosen = [np.array(Image.open(file).convert("RGB").resize((224, 224))) for file in files[:: len(files) // 8][:8]]
    pixels = (np.stack(chosen) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return [{"pixel_values": pair.contiguous()} for pair in torch.tensor(pixels).float().permute(0, 3, 1, 2).split(2)]


def sounds(name: str, _: Path) -> list[Batch]:
    """Two seconds each of a hum that swells and glides as a voice does, over noise."""
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    random = np.random.default_rng(0)
    time = np.arange(32000) / 16000

    def hum() -> Any:
        phase = (
            2 * np.pi * np.cumsum(random.uniform(100, 220) * (1 + 0.2 * np.sin(random.uniform(2, 9) * time))) / 16000
        )
        voice = sum(random.uniform(0, 1 / k) * np.sin(k * phase) for k in range(1, 25))
        return 0.1 * voice * np.sin(random.uniform(6, 14) * time) ** 2 + random.normal(0, 0.003, time.shape)

    return [dict(extractor([hum(), hum()], sampling_rate=16000, return_tensors="pt")) for _ in range(4)]


def of_transformers(kind: str, name: str) -> torch.nn.Module:
    return getattr(transformers, kind).from_pretrained(name, dtype=torch.float32, attn_implementation="eager")


# The name on the Hub, its class, its inputs, and the outputs that count.
MODELS: dict[str, tuple[str, str, Callable[[str, Path], list[Batch]], list[str]]] = {
    "flan-t5": ("google/flan-t5-small", "T5EncoderModel", texts, ["last_hidden_state"]),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", texts, ["logits"]),
    "bart": ("facebook/bart-large-mnli", "BartModel", texts, ["last_hidden_state"]),
    "bert": ("google-bert/bert-base-uncased", "AutoModel", texts, ["last_hidden_state", "pooler_output"]),
    "dinov2": ("facebook/dinov2-small", "AutoModel", pictures, ["last_hidden_state"]),
    "detr": ("facebook/detr-resnet-50", "DetrForObjectDetection", pictures, ["logits", "pred_boxes"]),
    "efficientnet": ("timm/efficientnet_b0.ra_in1k", "timm", pictures, ["logits"]),
    "whisper": ("openai/whisper-tiny", "WhisperModel", sounds, ["last_hidden_state"]),
    "wav2vec2": ("facebook/wav2vec2-base-960h", "Wav2Vec2ForCTC", sounds, ["logits"]),
}


class Chosen(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, inputs: list[str], outputs: list[str]) -> None:
        super().__init__()
        self.model, self.inputs, self.outputs = model, inputs, outputs

    def forward(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        if not isinstance(self.model, transformers.PreTrainedModel):
            return [self.model(*tensors)]
        result = self.model(**dict(zip(self.inputs, tensors, strict=True)))
        return [result[name] for name in self.outputs]


def export(key: str, photos: Path, folder: Path) -> None:
    """Writes net.onnx, and the batches 0.npz to 3.npz."""
    name, kind, make_batches, outputs = MODELS[key]
    model: Any = timm.create_model("hf_hub:" + name, pretrained=True) if kind == "timm" else of_transformers(kind, name)
    model = model.encoder if key == "whisper" else model
    batches = make_batches(name, photos)
    folder.mkdir(parents=True, exist_ok=True)
    for index, batch in enumerate(batches):
        np.savez(folder / f"{index}.npz", **{input_name: tensor.numpy() for input_name, tensor in batch.items()})
    inputs = list(batches[0])
    axes = dict.fromkeys([0, 1] if make_batches is texts else [0], torch.export.Dim.DYNAMIC)
    torch.onnx.export(
        Chosen(model, inputs, outputs).eval(),
        (list(batches[0].values()),),
        folder / "net.onnx",
        input_names=inputs,
        output_names=outputs,
        dynamic_shapes=([axes] * len(inputs),),
        verbose=False,
    )
