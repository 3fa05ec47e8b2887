model:
  huggingface: openai/whisper-tiny
data:
  task: speech-recognition
  root: data  # --set data.root=YOUR_DATA; docs/benchmarks.md says where the data is from
  calibration: {file: tasks/speech.csv, rows: [0, 8]}
  validation: {file: tasks/speech.csv, rows: [8, 16]}
  holdout: {file: tasks/speech.csv, rows: [16, 56]}
budget: {absolute: 0.03}
latency: {batch_size: 1, new_tokens: 16, threads: 2}
search: {trials: 6, timeout: null}
tracking: {uri: "sqlite:///../../mlflow.db", experiment: tasks}
output: ../../out/tasks/speech-recognition
