"""The rest of Prefect: deployments, triggers, locks, the GPU job, Dask, and finding a session."""
