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
latency: {prompt_tokens: 8, new_tokens: 12, threads: 2}  # a short prompt, so that decoding decides
space:  # one form for each width, since GPTQ runs once for every form of a weight
  - {mode: dynamic, per_token: true, smooth: 0.5, smooth_by: share, rotate: true, weight_bits: [8, 5, 4]}
  - {layers: [lm_head, model.embed_tokens], smooth: none, rotate: false, weight_bits: [8, 5]}  # so they share one table
search: {trials: 6, timeout: null}
tracking: {uri: "sqlite:///../../mlflow.db", experiment: smollm2}
output: ../../out/smollm2
