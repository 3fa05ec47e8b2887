model:
  huggingface: sentence-transformers/all-MiniLM-L6-v2
data:
  task: feature-extraction
  root: data  # --set data.root=YOUR/sst2; docs/benchmarks.md says where the data is from
  calibration: calibration.tsv
  validation: validation.tsv
  holdout: holdout.tsv
  text: sentence
  limit: {calibration: 256}
metric: cosine
budget: {absolute: 0.01}
latency: {sample: 4, batch_size: 32, statistic: mean, threads: 2}
search: {timeout: 300}
tracking: {uri: "sqlite:///../../mlflow.db", experiment: minilm}
output: ../../out/minilm
