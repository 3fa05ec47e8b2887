"""A case: a module as source code, how to quantize it, and the calls to make."""

import math
import re
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

import autoq
from tests.fuzz.inputs import Input

INPUT_NAMES = ("x", "z", "mask", "ids")
GLOBALS = {"math": math, "torch": torch, "nn": nn, "F": F, "__name__": __name__}
VARIABLE = re.compile(r"(?<![\w.'])(?:v\d+|x|z|mask|ids)\b")
_ASSIGNMENT = re.compile(r"(v\d+(?:, v\d+)*) = (.*)")


def assigned(statement):
    """The variables that it defines."""
    match = _ASSIGNMENT.fullmatch(statement)
    return match[1].split(", ") if match else []


def used(statement):
    match = _ASSIGNMENT.fullmatch(statement)
    return VARIABLE.findall(match[2] if match else statement)


class Call(NamedTuple):
    mode: str  # no_grad, inference_mode or enable_grad
    inputs: dict[str, Input]


@dataclass(frozen=True)
class Case:
    seed: int
    members: dict[str, str]  # the code that makes each attribute
    statements: tuple[str, ...]
    outputs: tuple[str, ...]
    decorator: str | None
    choices: dict[str, autoq.Choice]  # by attribute
    options: dict[str, bool]
    calibration: tuple[Call, ...]
    calls: tuple[Call, ...]

    @property
    def parameters(self):
        names = {name for statement in self.statements for name in used(statement)} | set(self.outputs)
        return [name for name in INPUT_NAMES if name in names]

    @property
    def used_members(self):
        names = set(re.findall(r"self\.(\w+)", " ".join(self.statements)))
        return {name: code for name, code in self.members.items() if name in names}

    def source(self):
        lines = ["class Net(nn.Module):", "    def __init__(self):", "        super().__init__()"]
        for name, code in self.used_members.items():
            made = code if code.startswith("nn.") else f"nn.Buffer({code})"
            lines.append(f"        self.{name} = {made}")
        lines.append("")
        if self.decorator:
            lines.append(f"    @torch.{self.decorator}()")
        lines.append(f"    def forward(self, {', '.join(self.parameters)}):")
        lines += [f"        {statement}" for statement in self.statements]
        lines.append(f"        return [{', '.join(self.outputs)}]")
        return "\n".join(lines)

    def module(self):
        namespace = dict(GLOBALS)
        exec(compile(self.source(), f"<module {self.seed}>", "exec"), namespace)
        torch.default_generator.manual_seed(self.seed)
        module = namespace["Net"]().eval()
        move_norms(module)
        return module

    def plan(self):
        choices = {name: choice for name, choice in self.choices.items() if name in self.used_members}
        return autoq.Plan(choices, self.options)

    def arguments(self, call):
        return [call.inputs[name].make() for name in self.parameters]

    def __str__(self):
        lines = [self.source(), ""]
        lines += [f"# {name}: {choice}" for name, choice in self.plan().items()]
        lines += [f"# {name} is on" for name, is_on in self.options.items() if is_on]
        for number, call in enumerate(self.calls):
            inputs = "; ".join(f"{name} = {call.inputs[name]}" for name in self.parameters)
            lines.append(f"# call {number}, under {call.mode}: {inputs}")
        return "\n".join(lines)


@torch.no_grad()
def move_norms(model):
    """As they are made, norms multiply by one and add zero, which would hide a weight that is left out."""
    for module in model.modules():
        if "Norm" not in type(module).__name__:
            continue
        for parameter in module.parameters(recurse=False):
            parameter += 0.3 * torch.randn_like(parameter)
        if getattr(module, "running_mean", None) is not None:
            module.running_mean.normal_(0, 0.3)
            module.running_var.uniform_(0.5, 2)
