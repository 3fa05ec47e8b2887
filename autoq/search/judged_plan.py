"""A delivered plan that remembers how it was chosen, so that a later run knows what its holdout can say of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from autoq.quant.choice import Plan, digest


@dataclass(frozen=True, eq=False)
class JudgedPlan(Plan):
    """`evidence` is the saved model's, with the plan's digest. It says nothing of a plan that was edited since."""

    evidence: Mapping[str, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, plan: Plan, evidence: Mapping[str, Any]) -> "JudgedPlan":
        return cls(plan.choices, plan.options, plan.reasons, plan.kernels, {**evidence, "plan": digest(plan)})

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"evidence": self.evidence}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "JudgedPlan":
        plan = Plan.from_dict(data)
        return cls(plan.choices, plan.options, plan.reasons, plan.kernels, data.get("evidence", {}))


def evidence_for(plan: Plan) -> Mapping[str, Any] | None:
    return plan.evidence if isinstance(plan, JudgedPlan) and plan.evidence.get("plan") == digest(plan) else None
