model:
  huggingface: google/vit-base-patch16-224
data:
  task: image-classification
  root: data  # --set data.root=YOUR/photos; docs/benchmarks.md says where the data is from
  calibration: {file: labels.csv, rows: [0, 64]}
  validation: {file: labels.csv, rows: [64, 200]}
  holdout: {file: labels.csv, rows: [200, 600]}
metric: agreement  # on 400 photos, a point of accuracy is within noise
budget: {absolute: 0.05}
latency: {batch_size: 1, threads: 2}
search: {timeout: 1200}
tracking: {uri: "sqlite:///../../mlflow.db", experiment: vit}
output: ../../out/vit
