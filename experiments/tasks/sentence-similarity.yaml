model:
  huggingface: sentence-transformers/all-MiniLM-L6-v2
data:
  task: sentence-similarity
  root: data  # --set data.root=YOUR_DATA; docs/benchmarks.md says where the data is from
  calibration: {file: tasks/pairs.csv, rows: [0, 90]}
  validation: {file: tasks/pairs.csv, rows: [90, 350]}
  holdout: {file: tasks/pairs.csv, rows: [350, 1189]}
  text: [first, second]
budget: {absolute: 0.01}
latency: {sample: 4, batch_size: 32, statistic: mean, threads: 2}
search: {trials: 6, timeout: null}
tracking: {uri: "sqlite:///../../mlflow.db", experiment: tasks}
output: ../../out/tasks/sentence-similarity
