"""Remote inputs that do not fit the download cache."""

import io
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save as as_safetensors
from support.tensors import assert_same, random_states, reference_mean

import avgtasks
from avgtasks.engine import loop
from avgtasks.errors import ChangedError, DamagedError
from avgtasks.storage import streams

SHAPES = {
    f"{layer}.{part}": shape
    for layer in range(4)
    for part, shape in {"weight": (500, 500), "bias": (500,)}.items()
}
INPUT_BYTES = 4_008_000
# The headers of all inputs, and a few samples of each, count too.
BOUND = 2 * INPUT_BYTES + 3_500_000


@pytest.fixture(autouse=True)
def small_cache(monkeypatch):
    monkeypatch.setenv("AVGTASKS_CACHE_GB", f"{BOUND / 1e9:.6f}")


def use_a_small_buffer(monkeypatch):
    monkeypatch.setattr(streams, "BUFFER_BYTES", 24 * 2**20)
    # Eight threads could spread further than so small a buffer reaches, as luck has it.
    monkeypatch.setattr(loop, "_MOST_THREADS", 1)


def as_pt(state):
    torch.save(state, buffer := io.BytesIO())
    return buffer.getvalue()


def serve(web, count=12, suffix=".pt"):
    states = random_states(count, shapes=SHAPES)
    for step, state in enumerate(states):
        web.files[f"/step_{step}{suffix}"] = (as_pt if suffix == ".pt" else as_safetensors)(state)
    return states, [web.url + path for path in web.files]


def disk_used():
    sizes = {}
    for path in Path("cache").rglob("*"):
        try:
            status = path.stat()
        except FileNotFoundError:
            continue
        sizes[status.st_ino] = status.st_blocks * 512
    return sum(sizes.values())


class Watching(list):
    """The server's list of requests, which also notes the most that the cache held at any."""

    peak = 0

    def append(self, request):
        self.peak = max(self.peak, disk_used())


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
@pytest.mark.parametrize("fits_in_memory", [True, False])
def test_each_input_is_downloaded_once_within_the_bound(web, suffix, fits_in_memory, monkeypatch):
    if not fits_in_memory:
        use_a_small_buffer(monkeypatch)
    states, urls = serve(web, suffix=suffix)
    web.requests = Watching()
    assert_same(avgtasks.average(urls, None).state_dict, reference_mean(states))
    assert INPUT_BYTES < web.requests.peak < 1.05 * BOUND
    assert sum(web.sent.values()) < 1.2 * len(states) * INPUT_BYTES


def test_what_fits_is_kept_for_the_next_window(web):
    states, urls = serve(web)
    avgtasks.average(urls[:4], None)
    web.sent.clear()
    web.requests = Watching()
    assert_same(avgtasks.average(urls[1:5], None).state_dict, reference_mean(states[1:5]))
    fetched = [path for path, size in sorted(web.sent.items()) if size > INPUT_BYTES / 2]
    assert fetched == ["/step_1.pt", "/step_4.pt"]

    avgtasks.average(urls[-4:], None)
    assert web.requests.peak < 1.1 * BOUND
    web.sent.clear()
    avgtasks.average(urls[-2:], None)
    assert sum(web.sent.values()) < 1000


def on_a_disk_of(size, *arguments):
    """Run the command with its cache and its output on a file system of this size."""
    Path("disk").mkdir(exist_ok=True)
    mount = f"mount -t tmpfs -o size={size} none disk"
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if not shutil.which("unshare") or subprocess.run([*private, mount], check=False).returncode:
        pytest.skip("this machine does not let a test mount a file system")
    script = f'{mount} && AVGTASKS_CACHE_DIR=disk/cache "$@" -o disk/out.pt && cp disk/out.pt .'
    command = [*private, script, "sh", sys.executable, "-m", "avgtasks", "average", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_inputs_four_times_the_bound_are_averaged_on_a_disk_that_cannot_hold_them(web):
    states, urls = serve(web)
    assert len(states) * INPUT_BYTES > 4 * BOUND
    done = on_a_disk_of(BOUND + INPUT_BYTES + 500_000, *urls)
    assert done.returncode == 0, done.stderr
    assert_same(avgtasks.load_weights("out.pt"), reference_mean(states))


@pytest.mark.parametrize(
    ("flags", "purpose"),
    [
        (["--search", "auto", "--evaluate", "false {path}", "--metric", "loss"], "for a search"),
        (["--method", "ties", "--base", "BASE"], "reads more than once"),
    ],
)
def test_a_job_that_cannot_hold_its_inputs_says_so_before_it_downloads(web, flags, purpose):
    _, (base, *urls) = serve(web)
    done = on_a_disk_of(20_000_000, *urls, *(flag.replace("BASE", base) for flag in flags))
    assert done.returncode == 1
    assert purpose in done.stderr
    assert " MB are needed and 1" in done.stderr
    assert sum(web.sent.values()) < 2 * INPUT_BYTES


def test_a_search_downloads_each_input_once(web):
    _, urls = serve(web)

    def loss(path):
        return avgtasks.load_weights(path)["0.weight"].square().mean().item()

    result = avgtasks.average(urls, None, search="auto", evaluate=loss, metric="loss", budget=8)
    assert len(result.candidates) > 4
    assert sum(web.sent.values()) < 1.05 * len(urls) * INPUT_BYTES
    assert disk_used() < 1.05 * BOUND


def test_a_streamed_input_is_checked_like_any_other(web):
    _, urls = serve(web)
    data = bytearray(web.files["/step_0.pt"])
    data[len(data) * 5 // 8] ^= 1
    web.files["/step_0.pt"] = bytes(data)
    with pytest.raises(DamagedError, match=r"step_0\.pt"):
        avgtasks.average(urls, None)


def test_a_stream_never_mixes_two_versions(web, open_uri):
    web.files["/large"] = bytes(3 * BOUND)
    source = open_uri(f"{web.url}/large")
    source.expect([(0, source.size)])
    web.files["/large"] = b"x" * 3 * BOUND
    with pytest.raises(ChangedError):
        source.read(0, 10)


def test_a_stream_gives_the_right_bytes_in_any_order(web, open_uri, monkeypatch):
    monkeypatch.setenv("AVGTASKS_CACHE_GB", "0")
    monkeypatch.setattr(streams, "BUFFER_BYTES", 2**19)
    chance = random.Random(0)
    data = web.files["/file"] = chance.randbytes(3_000_000)
    source = open_uri(f"{web.url}/file")

    def some_range():
        start = chance.randrange(len(data))
        return start, min(len(data), start + chance.choice([1, 5_000, 200_000, 1_500_000]))

    for _ in range(10):
        announced = [some_range() for _ in range(5)]
        source.expect(announced)
        for start, end in (*announced, some_range(), (len(data) - 1, len(data))):
            assert source.read(start, end - start) == data[start:end]
    assert disk_used() < 100_000


def test_inputs_whose_tensors_lie_in_another_order_are_downloaded_once(web, monkeypatch):
    use_a_small_buffer(monkeypatch)
    states, urls = serve(web)
    for path, state in zip(list(web.files)[:-1], states, strict=False):
        web.files[path] = as_pt(dict(reversed(state.items())))
    assert_same(avgtasks.average(urls, None).state_dict, reference_mean(states))
    assert sum(web.sent.values()) < 1.2 * len(states) * INPUT_BYTES
