model:
  factory: digits.py:model
data:
  factory: digits.py:data
metric: agreement  # the share of answers that are the float model's
budget: {absolute: 0.03}
latency: {batch_size: 64}
space: [{reduce_range: [false, true, weights]}]
search: {trials: 14, validation_rows: 2400, timeout: 120}
tracking: {uri: "sqlite:///../../mlflow.db", experiment: demo}
output: ../../out/demo
