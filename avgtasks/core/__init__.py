"""Select, search and write: an average from start to end, without MLflow or Prefect."""
