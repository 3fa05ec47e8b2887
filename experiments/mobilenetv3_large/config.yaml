model:
  huggingface: timm/mobilenetv3_large_100.ra_in1k  # it takes autoq's "timm" extra
data:
  task: image-classification
  root: data  # --set data.root=YOUR/photos; docs/benchmarks.md says where the data is from
  calibration: {file: labels.csv, rows: [0, 64]}
  validation: {file: labels.csv, rows: [64, 200]}
  holdout: {file: labels.csv, rows: [200, 600]}
metric: agreement
budget: {absolute: 0.03}
latency: {batch_size: 1, threads: 2}
search: {timeout: 280}
tracking: {uri: "sqlite:///../../mlflow.db", experiment: mobilenetv3_large}
output: ../../out/mobilenetv3_large
