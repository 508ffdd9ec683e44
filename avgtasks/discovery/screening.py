"""Opening the checkpoints that are about to be chosen, to keep out copies and unfinished files."""

from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from avgtasks.discovery.opened import OPENING_THREADS
from avgtasks.discovery.series import Listed
from avgtasks.engine.digests import Fingerprint
from avgtasks.engine.names import weights_of
from avgtasks.errors import ChangedError, DamagedError, InputError, NoWeightsError
from avgtasks.records import Ref


class FileScreen:
    """A `Screen` that reads headers, and as few weights as it takes to tell two files apart."""

    def __init__(
        self,
        listed: Mapping[str, Listed],
        section: str | None,
        *,
        running: Collection[str],
        keep_copies: bool,
    ) -> None:
        self._listed, self._section = listed, section
        self._running, self._keep_copies = running, keep_copies
        self._fingerprints: dict[str, Fingerprint] = {}
        self._failures: dict[str, BaseException] = {}
        self.notices: list[str] = []

    def prepare(self, refs: Sequence[Ref]) -> None:
        """Open these side by side: in some stores, that downloads them whole."""
        pool = ThreadPoolExecutor(OPENING_THREADS)
        try:
            opening = {ref.uri: pool.submit(self._listed[ref.uri].open) for ref in refs}
            for uri, future in opening.items():
                if failure := future.exception():
                    self._failures[uri] = failure
                    if not isinstance(failure, InputError | ChangedError):  # the store is down
                        raise failure
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def objection(self, ref: Ref, taken: Sequence[Ref]) -> str | None:
        try:
            fingerprint = self._fingerprint(ref)
        except NoWeightsError:
            if ref.run_id is None:  # it was asked for by name
                raise
            return "it holds no model weights"
        except (DamagedError, ChangedError) as error:
            if ref.run_id not in self._running:
                raise
            return f"it may still be uploading: {error}"
        if self._keep_copies:
            return None
        for other in taken:
            same_step = ref.step is not None and ref.step == other.step
            same_step &= ref.run_id == other.run_id
            if fingerprint.matches(self._fingerprint(other), trust_crcs=same_step):
                self.notices.append(
                    f"{ref.label} has the weights of {other.label}; it counts once."
                )
                return f"it has the same weights as {other.uri}"
            if same_step:
                raise InputError(
                    f"{ref.uri} and {other.uri} are both at step {ref.step}, with different "
                    "weights. Choose one series with source.pattern."
                )
        return None

    def _fingerprint(self, ref: Ref) -> Fingerprint:
        if ref.uri in self._failures:
            raise self._failures[ref.uri]
        if ref.uri not in self._fingerprints:
            weights = weights_of(self._listed[ref.uri].open(), self._section)
            self._fingerprints[ref.uri] = Fingerprint(weights)
        return self._fingerprints[ref.uri]
