"""A flow and its GPU job may be of different releases, so their JSON only ever gains keys."""

import json
import shutil
from pathlib import Path

import pytest

from avgtasks.orchestration.mailbox import Mailbox
from avgtasks.pipeline.session import Session
from avgtasks.recipe import Register
from avgtasks.tracking.results import Results

STORED = sorted(Path(__file__).parent.glob("schema-*/gpu-job/*.json"))


def assert_holds_all_of(written, stored):
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds_all_of(written[key], value)
    elif isinstance(stored, list):
        for pair in zip(written, stored, strict=True):
            assert_holds_all_of(*pair)
    else:
        assert written == stored


@pytest.mark.parametrize("file", STORED, ids=lambda file: f"{file.parts[-3]}/{file.stem}")
def test_what_a_release_sent_is_read_and_sent_on_whole(team, file):
    name = "Delivery.json" if file.stem == "delivery" else "Order.json"
    Path("sent").mkdir()
    shutil.copy(file, Path("sent", name))
    with Session() as session, (results := Results(session.connection, "avgtasks")).mailbox() as id:
        results.upload_model(id, Path("sent"))
        mailbox = Mailbox(session, Register(name="stored"), id)
        on_disk = Path(team.client.get_logged_model(id).artifact_location, name)
        record = mailbox.collect_delivery() if file.stem == "delivery" else mailbox.collect_order()
        on_disk.unlink()
        (mailbox.post_delivery if file.stem == "delivery" else mailbox.post_order)(record)
        written = json.loads(on_disk.read_text())
    stored = json.loads(file.read_text())
    if file.stem == "order-to-score":  # a job reads the flavor from the version itself
        assert written["average"].pop("flavor") is None
        del stored["average"]["flavor"]
    assert_holds_all_of(written, stored)
