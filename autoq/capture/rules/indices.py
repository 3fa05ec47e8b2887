"""Rules for the functions that masks and positions are made with."""

from autoq.capture.rules.pointwise import elementwise_result
from autoq.capture.rules.registry import rule

rule("floor_divide", "remainder", "logical_not", "logical_and", "logical_or")(elementwise_result)
