model:
  huggingface: cross-encoder/ms-marco-MiniLM-L6-v2
data:
  task: reranking
  root: data  # --set data.root=YOUR_DATA; docs/benchmarks.md says where the data is from
  calibration: {file: tasks/passages.csv, rows: [0, 90]}
  validation: {file: tasks/passages.csv, rows: [90, 350]}
  holdout: {file: tasks/passages.csv, rows: [350, 1190]}
  text: [question, context]
  candidates: 8
  limit: {calibration: 16, validation: 16, holdout: 64}
budget: {absolute: 0.01}
latency: {batch_size: 8, threads: 2}
search: {trials: 6, timeout: null}
tracking: {uri: "sqlite:///../../mlflow.db", experiment: tasks}
output: ../../out/tasks/reranking
