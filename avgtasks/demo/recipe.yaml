source:
  experiment: digits             # its latest run
select:
  last: 12
  metric: val_loss
  mode: min
average:
  search: auto
  refresh_batchnorm: digits:train_batches
model:
  factory: digits:build          # from digits.py, beside this file
  example: digits:example
evaluate:                        # guides the search
  function: digits:score
  args: {split: validation}
  metric: loss
  mode: min
register:
  name: digits
promote:                         # judges the result on data that the search never saw
  alias: champion
  function: digits:score
  args: {split: holdout}
  guards: {accuracy: 0.01}
