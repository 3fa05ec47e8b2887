model:
  huggingface: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  task: causal-lm
  root: data  # --set data.root=YOUR/wikitext2; docs/benchmarks.md says where the data is from
  max_length: 128
  calibration: {file: valid.txt, rows: [96, 144]}
  validation: {file: valid.txt, rows: [16, 28]}
  holdout: {file: valid.txt, rows: [32, 96]}  # enough to observe a drop; certifying one takes 500 windows
budget: {relative: 0.03}
latency: {prompt_tokens: 64, new_tokens: 16, threads: 2}
space: [{mode: [skip, dynamic], per_token: true, reduce_range: [weights, false], smooth: [none, 0.5], weight_bits: [8, 4]}]
search: {trials: 10, timeout: null}
tracking: {uri: "sqlite:///../../mlflow.db", experiment: smollm2}
output: ../../out/smollm2
