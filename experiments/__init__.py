"""Example configs and benchmarks. Run a benchmark from the repository's root: python -m experiments.search.scale"""

import os

os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1", NNCF_CI="1")
