"""MLflow finds the plugin that signs requests with a connection block's credentials."""

import importlib.metadata
import json
import subprocess
import sys

import pytest
import requests

from avgtasks import AvgtasksError
from avgtasks.tracking import credentials
from avgtasks.tracking.credentials import Credentials, signed_in
from avgtasks.tracking.mlflow_private import auth_of_provider


def test_only_requests_to_the_runs_server_are_signed():
    def authorization(url):
        request = requests.Request("GET", url, auth=auth_of_provider("avgtasks")).prepare()
        return request.headers.get("Authorization")

    with signed_in(Credentials(token="abc"), only_at="http://127.0.0.1:1"):
        assert authorization("http://127.0.0.1:1/health") == "Bearer abc"
        assert authorization("http://127.0.0.1:2/health") is None
    assert authorization("http://127.0.0.1:1/health") is None


def test_credentials_are_refused_if_mlflow_would_ignore_them(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda **_: ())
    credentials._check_plugin_is_installed.cache_clear()
    with pytest.raises(AvgtasksError, match="Install it again"), signed_in(Credentials(token="a")):
        pass


@pytest.mark.slow
def test_the_plugin_costs_other_programs_only_a_few_small_modules():
    program = (
        "import json, sys, mlflow.tracking.request_auth.registry\n"
        "print(json.dumps([name for name in sys.modules if name.startswith('avgtasks.')]))"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    modules = {name.removeprefix("avgtasks.") for name in json.loads(done.stdout)}
    assert modules == {"errors", "redaction", "tracking", "tracking.credentials"}
