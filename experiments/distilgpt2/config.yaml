model:
  huggingface: distilbert/distilgpt2
data:
  task: causal-lm
  root: data  # --set data.root=YOUR/wikitext2; docs/benchmarks.md says where the data is from
  max_length: 128
  calibration: {file: valid.txt, rows: [0, 16]}
  validation: {file: valid.txt, rows: [16, 32]}
  holdout: {file: valid.txt, rows: [32, 96]}  # enough to observe a drop; certifying one takes 500 windows
metric: perplexity
budget: {relative: 0.03}
latency: {batch_size: 1, sequence_length: 128, threads: 2}
search: {timeout: 300}
tracking: {uri: "sqlite:///../../mlflow.db", experiment: distilgpt2}
output: ../../out/distilgpt2
