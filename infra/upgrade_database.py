"""Run `mlflow db upgrade`, as a newer MLflow does not start on an older one's database.

The database's URI comes from the environment, since other users can read a command line.
"""

import os

from mlflow.db import commands

commands(["upgrade", os.environ["MLFLOW_BACKEND_STORE_URI"]])
