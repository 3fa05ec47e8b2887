"""Causal language modelling: perplexity over windows of one long text."""

from typing import Any

import torch
from torch import Tensor

from autoq.config import Config
from autoq.errors import InputError
from autoq.tasks.tables import is_table, read_table, read_text
from autoq.tasks.text import TokenTask


class CausalLanguageModelling(TokenTask):
    model_class = "AutoModelForCausalLM"
    batch_size = 2  # a window's logits take tens of megabytes

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.window = self.data.max_length or min(128, self.longest)
        self._tokens: dict[Any, Tensor] = {}

    def _stream(self, split: str) -> Tensor:
        path = self.path(split)
        if path not in self._tokens:
            column = self.data.text if isinstance(self.data.text, str) else self.data.text[0]
            text = (
                "\n\n".join(read_table(path, [column], allow_blanks=True)[column])
                if is_table(path)
                else read_text(path)
            )
            self._tokens[path] = torch.tensor(
                self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
            )
            if len(self._tokens[path]) < self.window:
                raise InputError(f"{path} has {len(self._tokens[path])} tokens, fewer than one window of {self.window}")
        return self._tokens[path]

    def batches(self, split: str) -> list[dict[str, Any]]:
        windows = self.pick(split, list(self._stream(split).unfold(0, self.window, self.window)))
        stacks = [torch.stack(list(chunk)) for chunk in self.chunks(windows)]
        return [{"input_ids": tokens, "labels": tokens} for tokens in stacks]

    def metric(self) -> str:
        return "perplexity"

    def example(self) -> dict[str, Any]:
        tokens, latency = self._stream("validation"), self.config.latency
        shape = latency.batch_size or 1, latency.sequence_length or self.window
        return {"input_ids": tokens[torch.arange(shape[0] * shape[1]) % len(tokens)].reshape(shape)}
