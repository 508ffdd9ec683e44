# A greedy soup of a sweep, built and judged on the GPU pool:
#   avgtasks deploy sweep_soup.yaml --pool cpu --gpu-pool gpu
source:
  experiment: spirals
  filter: "attributes.status = 'FINISHED'"
select:
  per_run: 2
  metric: val_loss
  mode: min
average:
  search: greedy
model:
  factory: spirals:build
  example: spirals:example
evaluate:
  function: spirals:score
  args: {seed: 1}
  metric: loss
  mode: min
register:
  name: spirals-soup
promote:
  alias: champion
  function: spirals:score
  args: {seed: 2}
  guards: {accuracy: 0.01}
