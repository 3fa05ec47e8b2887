model:
  huggingface: google-t5/t5-small
data:
  task: text-to-text
  root: data  # --set data.root=YOUR_DATA; docs/benchmarks.md says where the data is from
  calibration: {file: xquad/questions.csv, rows: [0, 96]}
  validation: {file: xquad/questions.csv, rows: [96, 160]}
  holdout: {file: xquad/questions.csv, rows: [160, 680]}
  text: english
  label: german
  prefix: "translate English to German: "
  batch_size: 32
budget: {absolute: 1}
latency: {batch_size: 1, new_tokens: 16, threads: 2}
search: {trials: 6, timeout: null}
tracking: {uri: "sqlite:///../../mlflow.db", experiment: tasks}
output: ../../out/tasks/text-to-text
