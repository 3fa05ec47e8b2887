model:
  huggingface: dslim/bert-base-NER
data:
  task: token-classification
  root: data  # --set data.root=YOUR_DATA; docs/benchmarks.md says where the data is from
  calibration: {file: wikigold/wikigold.conll.txt, rows: [0, 96]}
  validation: {file: wikigold/wikigold.conll.txt, rows: [96, 224]}
  holdout: {file: wikigold/wikigold.conll.txt, rows: [224, 824]}
budget: {absolute: 0.01}
latency: {batch_size: 1, threads: 2}
search: {trials: 6, timeout: null}
tracking: {uri: "sqlite:///../../mlflow.db", experiment: tasks}
output: ../../out/tasks/token-classification
