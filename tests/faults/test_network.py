import os
import threading

import pytest
from support.proxy import answer
from support.servers import free_port
from support.tensors import assert_same, random_states, reference_mean

from avgtasks import AvgtasksError
from avgtasks.storage.scratch import entries_folder

WEIGHT_BYTES = 2_000_000
SECOND = r"GET .*/epoch_1\.pt"


@pytest.fixture
def job(proxied_team, mlflow_server):
    return Job(proxied_team, mlflow_server)


class Job:
    """Three Adam checkpoints behind the proxy."""

    def __init__(self, team, server):
        self.team, self.run_id, self.states = team, team.start(), {}
        self.folder = server.artifacts / team.experiment / self.run_id / "artifacts"
        for epoch, state in enumerate(random_states(3, shapes={"w": (WEIGHT_BYTES // 4,)})):
            self.log(epoch, state)
        team.client.set_terminated(self.run_id)

    def log(self, epoch, state):
        moments = {"exp_avg": state["w"] + 1, "exp_avg_sq": state["w"] + 2}
        self.team.log(
            self.run_id, f"epoch_{epoch}.pt", {"model": state, "optimizer": {"state": {0: moments}}}
        )
        self.states[epoch] = state
        self.files = {file: file.read_bytes() for file in self.folder.iterdir()}

    def run(self):
        return self.team.run_flow(self.run_id, select={"last": 3})

    def assert_one_right_version(self):
        assert self.team.versions() == [1]
        assert_same(self.team.weights(1), reference_mean(list(self.states.values())))
        assert self.files == {file: file.read_bytes() for file in self.folder.iterdir()}


def cut(exchange):
    exchange.body = exchange.body[:-1000]


def cut_without_a_length(exchange):
    cut(exchange)
    del exchange.headers["content-length"]


def flip_a_bit(exchange):
    middle = len(exchange.body) // 4
    exchange.body = (
        exchange.body[:middle] + bytes([exchange.body[middle] ^ 1]) + exchange.body[middle + 1 :]
    )


unavailable = answer(503)


def drop(exchange):
    exchange.drop = True


@pytest.mark.long
def test_only_weights_are_fetched_and_only_once(job, proxy, monkeypatch, tmp_path):
    job.run()
    assert 3 * WEIGHT_BYTES < proxy.downloaded("epoch_") < 0.4 * sum(map(len, job.files.values()))
    job.assert_one_right_version()

    job.log(3, {"w": job.states[0]["w"] * 2})
    proxy.log.clear()
    assert job.run().version == 2
    assert proxy.downloaded("epoch_[012]") < 100 < WEIGHT_BYTES < proxy.downloaded("epoch_3")

    monkeypatch.setenv("AVGTASKS_CACHE_DIR", str(tmp_path / "another worker"))
    proxy.log.clear()
    assert not job.run().created
    assert proxy.downloaded() < WEIGHT_BYTES / 3
    assert len(job.team.result_runs()) == 2


@pytest.mark.parametrize("fault", [cut, cut_without_a_length, drop])
def test_a_download_that_is_cut_short_is_retried(job, proxy, fault):
    proxy.spoil(SECOND, fault, larger_than=WEIGHT_BYTES / 2)
    job.run()
    assert proxy.fired == 1
    job.assert_one_right_version()


@pytest.mark.parametrize(
    ("fault", "times", "message"),
    [
        (cut_without_a_length, 4, "epoch_1.pt keeps being cut short"),
        (flip_a_bit, 1, "epoch_1.pt is damaged"),
    ],
)
def test_a_bad_download_fails_the_run_and_is_not_kept(job, proxy, fault, times, message):
    proxy.spoil(SECOND, fault, times=times, larger_than=WEIGHT_BYTES / 2)
    with pytest.raises(AvgtasksError, match=message):
        job.run()
    assert job.team.versions() == []
    job.run()
    job.assert_one_right_version()


def test_an_object_overwritten_midway_is_never_mixed(job, proxy):
    proxy.spoil(SECOND, lambda _: job.log(1, {"w": -job.states[1]["w"]}), larger_than=1000)
    before = job.states[1]
    job.run()
    assert job.states[1] is not before
    job.assert_one_right_version()


def test_a_store_without_ranges_or_versions_is_read_whole_and_never_cached(job, proxy):
    def strip(exchange):
        for header in ("etag", "last-modified"):
            exchange.headers.pop(header, None)

    proxy.spoil(
        "GET", lambda exchange: exchange.request_headers.pop("Range", None), times=-1, before=True
    )
    proxy.spoil("GET", strip, times=-1)
    assert [job.run().created for _ in range(2)] == [True, False]
    job.assert_one_right_version()
    job.log(1, {"w": -job.states[1]["w"]})
    assert job.run().version == 2


def test_503s_pass(job, proxy):
    for pattern in (
        SECOND,
        "runs/get",
        "PUT .*weights",
        "runs/create",
        "models/create",
        "versions/create",
    ):
        proxy.spoil(pattern, unavailable, before=True)
    job.run()
    assert proxy.fired == 6
    job.assert_one_right_version()


@pytest.mark.parametrize("retries", ["0", "3"])
def test_a_version_that_is_created_and_loses_its_reply(job, proxy, monkeypatch, retries):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", retries)
    proxy.spoil("model-versions/create", drop)
    assert (job.run().created, proxy.fired) == (True, 1)
    job.assert_one_right_version()


def test_an_upload_that_does_not_come_back_is_not_registered(job, proxy):
    proxy.spoil("GET .*weights.safetensors", flip_a_bit, larger_than=1000)
    with pytest.raises(AvgtasksError, match="did not come back"):
        job.run()
    assert job.team.versions() == []
    job.run()
    job.assert_one_right_version()


def test_a_server_restart(job, proxy, mlflow_server):
    restart = threading.Thread(target=mlflow_server.start)
    proxy.spoil("PUT .*weights", lambda _: (mlflow_server.stop(), restart.start()), before=True)
    job.run()
    restart.join()
    job.assert_one_right_version()


def test_the_cache_is_bounded_and_survives_damage(job, monkeypatch):
    job.team.run_flow(job.run_id, register={"name": f"{job.team.name}-other"})
    for entry in entries_folder().iterdir():
        if entry.stat().st_size > WEIGHT_BYTES:
            with entry.open("r+b") as file:
                file.seek(WEIGHT_BYTES // 2)
                file.write(b"bit rot")
    job.run()
    monkeypatch.setenv("AVGTASKS_CACHE_GB", "0.003")
    job.assert_one_right_version()
    assert 0 < sum(entry.stat().st_blocks * 512 for entry in entries_folder().iterdir()) <= 3e6


def test_a_wrong_address_fails_without_mlflows_retries_or_its_password(team, cli, proxy):
    os.environ["MLFLOW_TRACKING_URI"] = f"http://me:hunter2@127.0.0.1:{free_port()}"
    status, _, err = cli("run", team.recipe("abc"))
    assert (status, "MLflow does not answer" in err, "hunter2" in err) == (1, True, False)
    os.environ["MLFLOW_TRACKING_URI"] = f"{proxy.url}/elsewhere"
    assert "is not an MLflow server" in cli("run", team.recipe("abc")).err
    assert len(proxy.log) == 2


def test_a_flow_downloads_inputs_once_though_the_cache_cannot_hold_them(job, proxy, monkeypatch):
    monkeypatch.setenv("AVGTASKS_CACHE_GB", "0.001")
    on_disk = []

    def note_the_disk(_):
        files = [*entries_folder().iterdir(), *entries_folder().parent.glob("scratch/*/*")]
        on_disk.append(max((file.stat().st_blocks * 512 for file in files), default=0))

    proxy.spoil(r"GET .*/epoch_\d\.pt", note_the_disk, times=-1, larger_than=WEIGHT_BYTES / 2)
    job.run()
    assert 0 < max(on_disk) < 1e6
    assert proxy.downloaded("epoch_") < 1.2 * 3 * WEIGHT_BYTES
    job.assert_one_right_version()
