"""What the tasks and the flow need from Prefect: locks, other machines and deployments."""
