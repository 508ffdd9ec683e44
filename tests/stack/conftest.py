import boto3
import pytest


@pytest.fixture(autouse=True)
def fresh_credentials(monkeypatch):
    """MLflow uses boto3's default session, which would keep another server's keys."""
    monkeypatch.setattr(boto3, "DEFAULT_SESSION", None)
