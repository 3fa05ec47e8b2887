import small
import torch

from autoq.problem import Problem, Terms


def test_the_default_workload_spans_the_real_lengths_whatever_comes_first():
    def batch(length):
        return {"input_ids": torch.ones(1, 128, dtype=torch.long), "attention_mask": (torch.arange(128) < length)[None]}

    validation = [batch(length) for length in (2, *range(91, 110))]
    workload = Problem(small.mlp(), (validation, validation, validation), Terms()).workload
    assert [int(timed["attention_mask"].sum()) for timed in workload.batches] == [92, 96, 100, 104, 108]
    assert workload.example["attention_mask"].sum() == 100
