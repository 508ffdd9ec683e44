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
  recheck: 0
register:
  name: NAME
  tags: {team: risk}
promote:
  alias: champion
  approval: true
