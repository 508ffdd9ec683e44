"""What the flows and tasks need of Prefect: its server, deployments, events, locks and workers."""
