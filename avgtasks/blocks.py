"""A Prefect block for MLflow. Every server and worker imports this, so it stays light."""

from prefect.blocks.core import Block
from pydantic import Field, SecretStr

__all__ = ["MlflowConnection"]


class MlflowConnection(Block):
    """Where avgtasks finds MLflow, and how it signs in.

    Attributes:
        tracking_uri: The address of MLflow's server or database.
        username: For basic authentication, with `password`.
        password: That user's password.
        token: A bearer token, in place of a user and a password.
        environment: More variables for the run, such as S3 keys or MLFLOW_WORKSPACE.

    Example:
        Name the block when you deploy a recipe:
        ```bash
        avgtasks deploy recipe.yaml --pool POOL --connection BLOCK_NAME
        ```
    """

    _block_type_name = "MLflow Connection"
    _block_type_slug = "avgtasks-mlflow-connection"

    tracking_uri: SecretStr = Field(description="Secret, since a database URI holds a password.")
    username: str | None = None
    password: SecretStr | None = None
    token: SecretStr | None = None
    environment: dict[str, SecretStr] = Field(
        default_factory=dict,
        description="More variables, such as MLFLOW_S3_ENDPOINT_URL and the AWS keys.",
    )
