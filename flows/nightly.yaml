# A rolling average of the job that is training now:
#   avgtasks deploy nightly.yaml --pool cpu --cron "0 3 * * *"
source:
  experiment: spirals
select:
  last: 5
average:
  refresh_batchnorm: spirals:train_batches
model:
  factory: spirals:build
  example: spirals:example
evaluate:
  function: spirals:score
  args: {seed: 1}
  metric: loss
  mode: min
register:
  name: spirals
promote:
  alias: champion
  confidence: 0.95
