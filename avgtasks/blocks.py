"""A Prefect block for MLflow. Every server and worker imports this, so it stays light."""

from prefect.blocks.core import Block
from pydantic import Field, SecretStr

__all__ = ["MlflowConnection"]


class MlflowConnection(Block):
    """Where avgtasks finds MLflow, and how it signs in.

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

    def _variables(self) -> dict[str, str]:
        named = {
            "MLFLOW_TRACKING_URI": self.tracking_uri,
            "MLFLOW_TRACKING_USERNAME": self.username,
            "MLFLOW_TRACKING_PASSWORD": self.password,
            "MLFLOW_TRACKING_TOKEN": self.token,
            **self.environment,
        }
        return {
            name: value if isinstance(value, str) else value.get_secret_value()
            for name, value in named.items()
            if value
        }
