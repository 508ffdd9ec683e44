"""The steps of the pipeline: functions of a session, a recipe's sections and records."""
