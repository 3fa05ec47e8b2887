model:
  huggingface: distilbert/distilbert-base-cased-distilled-squad
data:
  task: question-answering
  root: data  # --set data.root=YOUR_DATA; docs/benchmarks.md says where the data is from
  calibration: {file: xquad/xquad.en.json, rows: [0, 90]}
  validation: {file: xquad/xquad.en.json, rows: [90, 350]}
  holdout: {file: xquad/xquad.en.json, rows: [350, 1190]}
  limit: {calibration: 24, validation: 32, holdout: 150}
budget: {absolute: 0.02}
latency: {batch_size: 1, threads: 2}
search: {trials: 6, timeout: null}
tracking: {uri: "sqlite:///../../mlflow.db", experiment: tasks}
output: ../../out/tasks/question-answering
