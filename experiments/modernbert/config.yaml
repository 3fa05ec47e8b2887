model:
  huggingface: answerdotai/ModernBERT-base
data:
  task: feature-extraction
  root: data  # --set data.root=YOUR/sst2; docs/benchmarks.md says where the data is from
  calibration: calibration.tsv
  validation: validation.tsv
  holdout: holdout.tsv
  text: sentence
  limit: {calibration: 256, holdout: 512}
metric: token_cosine  # of each real token, less the mean output; a sentence's mean hides most of the error
budget: {absolute: 0.005}
latency: {batch_size: 1, sequence_length: 128, threads: 2}
search: {trials: 14, timeout: 900}
tracking: {uri: "sqlite:///../../mlflow.db", experiment: modernbert}
output: ../../out/modernbert
