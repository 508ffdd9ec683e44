source:
  runs: [RUN_ID]
average:
  search: window
model:
  factory: line:build
  example: line:example
evaluate:
  function: line:validate
  metric: loss
register:
  name: NAME
promote:
  alias: champion
