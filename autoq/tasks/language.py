"""Causal language modelling: perplexity over windows of one long text."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from autoq.config import Config
from autoq.errors import InputError
from autoq.models.transformers.decoding import generate
from autoq.tasks.base import Row, Template
from autoq.tasks.delimited import read_text
from autoq.tasks.hub import Checkpoint
from autoq.tasks.tables import is_table, read_table
from autoq.tasks.tokens import TokenTask


class CausalLanguageModelling(TokenTask):
    model_class = "AutoModelForCausalLM"
    batch_size = 2  # a window's logits take tens of megabytes
    endings = ("ForCausalLM", "LMHeadModel")
    template = Template("", "{relative: 0.03}", "{prompt_tokens: HALF, new_tokens: HALF}", ".txt", "plain text")

    def __init__(self, config: Config, checkpoint: Checkpoint) -> None:
        super().__init__(config, checkpoint)
        self.window = self.data.max_length or min(128, self.longest)
        # A model attends to BOS throughout, and has its largest activations there.
        marked = self.tokenizer("a", return_special_tokens_mask=True)
        leading = takewhile(lambda pair: pair[1], zip(marked["input_ids"], marked["special_tokens_mask"], strict=True))
        self._opening = torch.tensor([token for token, _ in leading], dtype=torch.long)
        self._stride = self.window - len(self._opening)
        if self.window < 2 or self._stride < 1:
            raise InputError(f"data.max_length: a window of {self.window} leaves no token to predict")
        self._documents: dict[Any, list[tuple[dict[str, str], Tensor]]] = {}

    def _read(self, split: str) -> list[tuple[dict[str, str], Tensor]]:
        """One stream of tokens for each combination of the columns that slice or group the rows."""
        path, names = self.path(split), self.columns(split)
        if (path, *names) not in self._documents:
            if is_table(path):
                column = self.data.text if isinstance(self.data.text, str) else self.data.text[0]
                table = read_table(path, [column, *names], [column, *names])
                parts = table.groupby(names, sort=False) if names else [((), table)]
                texts = [(dict(zip(names, keys, strict=True)), "\n\n".join(rows[column])) for keys, rows in parts]
            elif names:
                raise InputError(f'{path} is plain text, so it has no column "{names[0]}"; use a table')
            else:
                texts = [({}, read_text(path))]
            ids = self.tokenizer([text for _, text in texts], add_special_tokens=False, verbose=False)["input_ids"]
            self.check_tokens([token for own in ids for token in own[:10_000]], split)
            if (longest := max(map(len, ids))) < self._stride:
                raise InputError(f"{path} has {longest} tokens, fewer than the {self._stride} of one window")
            self._documents[path, *names] = [
                (own, torch.tensor(tokens)) for (own, _), tokens in zip(texts, ids, strict=True)
            ]
        return self._documents[path, *names]

    def rows(self, split: str) -> list[tuple[dict[str, str], Tensor]]:
        long = [(slices, tokens) for slices, tokens in self._read(split) if len(tokens) >= self._stride]
        parts = [(slices, part) for slices, tokens in long for part in tokens.unfold(0, self._stride, self._stride)]
        return [(slices, torch.cat([self._opening, part])) for slices, part in self.pick(split, parts)]

    def batches(self, split: str) -> list[dict[str, Any]]:
        found = []
        for chunk in self.chunks(self.rows(split)):
            tokens = torch.stack([window for _, window in chunk])
            found.append(
                {"input_ids": tokens, "labels": tokens}
                | {name: [own[name] for own, _ in chunk] for name in self.columns(split)}
            )
        return found

    def lengths_vary(self) -> bool:
        return False

    def sample(self, count: int) -> list[dict[str, Any]]:
        return [
            {"input_ids": torch.stack([window for _, window in rows])}
            for rows in self.drawn(self.rows("validation"), count)
        ]

    def request_columns(self) -> list[str]:
        return self.input_columns()[:1]

    def metric(self) -> str:
        return "perplexity"

    def example(self) -> dict[str, Any]:
        tokens, latency = torch.cat([own for _, own in self._read("validation")]), self.config.latency
        count, length = latency.batch_size or 1, latency.sequence_length or latency.prompt_tokens or self.window
        texts = tokens[torch.arange(count * length) % len(tokens)].reshape(count, length)
        return {"input_ids": torch.cat([self._opening.expand(count, -1), texts], 1)[:, :length].contiguous()}

    def answer(self, model: Any, rows: Sequence[Row]) -> list[Any]:
        """What follows each text."""
        prompts = [self.tokenizer(row.inputs[0], return_tensors="pt", return_token_type_ids=False) for row in rows]
        room = [min(self.config.latency.new_tokens or 64, self.longest - own["input_ids"].shape[1]) for own in prompts]
        if min(room) < 1:
            raise InputError(f"{rows[room.index(min(room))].where}: it fills the model's {self.longest} positions")
        ids = [generate(model, own, max_new_tokens=most)[0] for own, most in zip(prompts, room, strict=True)]
        return [
            self.tokenizer.decode(whole[own["input_ids"].shape[1] :], skip_special_tokens=True)
            for own, whole in zip(prompts, ids, strict=True)
        ]
