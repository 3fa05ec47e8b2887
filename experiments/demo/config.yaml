model:
  factory: digits.py:model
data:
  factory: digits.py:data
metric: accuracy
budget: {absolute: 0.01}
latency: {batch_size: 64}
search: {trials: 16, timeout: 90}
tracking: {uri: "sqlite:///../../mlflow.db", experiment: demo}
output: ../../out/demo
