"""Building, loading, scoring, exporting and comparing models. None of it needs MLflow.

A search from the command line must not wait for torch. So `build`, `import_closure`,
`isolated_imports`, `keys`, `score` and `user_code` import it only when they use it.
"""
