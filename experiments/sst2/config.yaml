model:
  huggingface: distilbert/distilbert-base-uncased-finetuned-sst-2-english
data:
  task: text-classification
  root: data  # --set data.root=YOUR/sst2; docs/benchmarks.md says where the data is from
  calibration: calibration.tsv
  validation: validation.tsv
  holdout: holdout.tsv
  text: sentence
  label: label
  limit: {calibration: 256}
metric: accuracy
budget: {absolute: 0.01, confidence: 0.95}
latency: {batch_size: 1, sequence_length: 128, threads: 2}
search: {strategy: auto, timeout: 540}
tracking: {uri: "sqlite:///../../mlflow.db", experiment: sst2}
output: ../../out/sst2
