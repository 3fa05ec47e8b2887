"""Int8 against fp16 on a CUDA GPU. Both take and return fp16. Only speed is measured, so the weights are random."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn

import autoq
from autoq.measure.latency import interleave
from autoq.quant.batches import Caller

_REPEATS = 10  # calls between two waits for the GPU


def cases() -> Iterator[tuple[str, nn.Module, Callable[[int], Any], list[int]]]:
    for inputs, outputs in (768, 3072), (4096, 4096), (4096, 16384):
        rows = lambda count, inputs=inputs: torch.randn(count, inputs)  # noqa: E731
        yield f"Linear {inputs}×{outputs}, rows:", nn.Linear(inputs, outputs), rows, [16, 1024, 16384]
    tokens = lambda count: {"input_ids": torch.randint(30000, (count, 128))}  # noqa: E731
    pictures = lambda count: {"pixel_values": torch.randn(count, 3, 224, 224)}  # noqa: E731
    t = transformers
    yield "DistilBERT, 128 tokens, batch", t.DistilBertForSequenceClassification(t.DistilBertConfig()), tokens, [1, 256]
    yield "ViT-B, batch", t.ViTForImageClassification(t.ViTConfig()), pictures, [1, 128]
    yield "ResNet-50, batch", t.ResNetForImageClassification(t.ResNetConfig()), pictures, [128]


def on_gpu(batch: Any) -> Any:
    if isinstance(batch, dict):
        return {name: on_gpu(tensor) for name, tensor in batch.items()}
    batch = batch.to("cuda", torch.float16 if batch.is_floating_point() else None)
    return batch.contiguous(memory_format=torch.channels_last) if batch.dim() == 4 else batch


def recorded(call: Callable[[], Any]) -> Callable[[], None]:
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def waited(call: Callable[[], Any]) -> Callable[[], None]:
    def run() -> None:
        for _ in range(_REPEATS):
            call()
        torch.cuda.synchronize()

    return run


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(
        "| | fp16, ms | int8's speed over it | fp16 as a CUDA graph, ms | int8's speed over it |\n|---|---|---|---|---|"
    )
    for name, model, batch, counts in cases():
        int8 = autoq.quantize(model.eval(), autoq.Choice(reduce_range=False), [batch(2)]).cuda().half()
        fp16 = copy.deepcopy(model).to("cuda", torch.float16, memory_format=torch.channels_last)
        for count in counts:
            example = on_gpu(batch(count))
            calls = [Caller().bind(contestant, example) for contestant in (fp16, int8)]
            seconds = interleave([*map(waited, calls), *map(waited, map(recorded, calls))], 1.5, (7, 51)) / _REPEATS
            cells = [f"{np.median(a) * 1e3:.3g} | {np.median(a / b):.2f}×" for a, b in (seconds[:2], seconds[2:])]
            print(f"| {name} {count} | {' | '.join(cells)} |", flush=True)


main()
