"""The JSON that a flow and its GPU job exchange. The two may be of different releases."""

import dataclasses
import json
from typing import Any

from pydantic import TypeAdapter

from avgtasks.pipeline.session import Session
from avgtasks.recipe import Register
from avgtasks.records import Evaluation, RegisteredAverage, Selection, UploadedAverage
from avgtasks.storage.source import read_json
from avgtasks.tracking import lineage
from avgtasks.tracking.results import Results


@dataclasses.dataclass(frozen=True)
class BuildOrder:
    selection: Selection
    force: bool = False


# Build a result, or only score a registered one.
Order = BuildOrder | RegisteredAverage


@dataclasses.dataclass(frozen=True)
class Delivery:
    average: UploadedAverage | RegisteredAverage
    evaluation: Evaluation | None


class Mailbox:
    """The files in the temporary logged model `model_id`."""

    def __init__(self, session: Session, register: Register, model_id: str) -> None:
        self._session, self._register, self._model_id = session, register, model_id

    def post_order(self, order: Order) -> None:
        if isinstance(order, BuildOrder):
            self._post("Order.json", dataclasses.asdict(order) | {"average": None})
        else:
            self._post("Order.json", {"selection": None, "average": lineage.to_document(order)})

    def collect_order(self) -> Order:
        document = self._collect("Order.json")
        if document["average"] is None:
            return TypeAdapter(BuildOrder).validate_python(document)
        average = lineage.from_document(document["average"], self._register.name)
        assert isinstance(average, RegisteredAverage)
        return average

    def post_delivery(self, delivery: Delivery) -> None:
        average = lineage.to_document(delivery.average)
        evaluation = delivery.evaluation and dataclasses.asdict(delivery.evaluation)
        self._post("Delivery.json", {"average": average, "evaluation": evaluation})

    def collect_delivery(self) -> Delivery:
        document = self._collect("Delivery.json")
        scores = document["evaluation"]
        return Delivery(
            lineage.from_document(document["average"], self._register.name),
            scores and TypeAdapter(Evaluation).validate_python(scores),
        )

    def _post(self, name: str, document: dict[str, Any]) -> None:
        folder = self._session.scratch.new_folder()
        (folder / name).write_text(json.dumps(document))
        results = Results(self._session.connection, self._register.experiment)
        results.upload_model(self._model_id, folder)

    def _collect(self, name: str) -> dict[str, Any]:
        folder = self._session.artifacts.open_folder(f"models:/{self._model_id}")
        return read_json(folder.file(name))
