source:
  runs: [RUN_ID]
  pattern: "checkpoints/*"
select:
  best: 3
  steps: 0:3
  metric: val_loss
  mode: min
average:
  search: window
  budget: 20
  dtype: float32
  keys: strict
  integers: newest
  device: cpu
model:
  factory: project:build
  args: {width: 8}
  example: project:example
evaluate:
  function: project:validate
  args: {seed: 1}
  metric: loss
  mode: min
register:
  name: NAME
promote:
  alias: champion
  function: project:holdout
  min_gain: 1e-4
  confidence: 0.9
  guards: {fit@1: {max_drop: 0.5}}
