model:
  huggingface: facebook/detr-resnet-50  # its backbone takes autoq's "timm" extra
data:
  task: object-detection
  root: data  # --set data.root=YOUR/photos; docs/benchmarks.md says where the data is from
  calibration: {file: labels.csv, rows: [0, 32]}
  validation: {file: labels.csv, rows: [64, 112]}
  holdout: {file: labels.csv, rows: [200, 328]}
  label: null  # the photos have no boxes, so the float model's are the objects
  image_size: 256  # the photos' own; the processor would enlarge them to 800
metric: map
budget: {absolute: 0.2}  # of 1; it counts a box that moves by a few pixels as partly lost
latency: {batch_size: 1, threads: 2}
search: {trials: 12, timeout: 900}
tracking: {uri: "sqlite:///../../mlflow.db", experiment: detr}
output: ../../out/detr
