import io
import os
import pty
import re
import subprocess
import sys
import termios
import textwrap
from contextlib import suppress

from support.servers import wait_for

from avgtasks.utils import progress

IMPORTS = "import sys\nfrom avgtasks.utils.progress import *\n"


def command(script):
    return [sys.executable, "-c", IMPORTS + textwrap.dedent(script)]


def on_terminal(script, columns=80):
    """Return all that a script writes to a real terminal."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24 if columns else 0, columns))
    with subprocess.Popen(command(script), stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        output = b""
        with suppress(OSError):  # Linux ends a terminal's output with EIO
            while chunk := os.read(ours, 4096):
                output += chunk
    os.close(ours)
    assert process.returncode == 0, output.decode()
    return output.decode()


def screen(output, columns=80):
    """Return the rows that the output leaves on show."""
    assert "\x1b" not in output
    rows, column = [[" "] * columns], 0
    for char in output:
        if char == "\r":
            column = 0
        elif char == "\n":
            rows.append([" "] * columns)
        else:
            if column == columns:
                rows.append([" "] * columns)
                column = 0
            rows[-1][column] = char
            column += 1
    return ["".join(row).rstrip() for row in rows]


def frames(output):
    return [frame.strip() for frame in output.split("\r") if frame.strip()]


def test_nested_blocks_share_a_line_and_leave_nothing():
    output = on_terminal("""
        @status("Inner")
        def inner(): ...

        with progress_line("Outer") as progress:
            inner()
            progress(50, 100)
            inner()
            progress(100, 100)
    """)
    labels = [frame[:5] for frame in frames(output)]
    assert labels == ["Outer", "Inner", "Outer", "Outer", "Inner", "Outer", "Outer"]
    assert " 50%" in frames(output)[-2]
    assert "100%" in frames(output)[-1]
    assert screen(output) == [""]


def test_an_error_passes_through_and_clears_the_line():
    output = on_terminal("""
        try:
            with status("Working"):
                raise OSError("disk full")
        except OSError as error:
            print(error)
    """)
    assert screen(output) == ["disk full", ""]


def test_threads_may_finish_in_any_order():
    output = on_terminal("""
        import time
        from concurrent.futures import ThreadPoolExecutor

        def work(number):
            with status(f"Run {number}"), progress_line("Averaging") as progress:
                for tenth in range(11):
                    progress(tenth, 10)
                    time.sleep(number % 5 / 1000)

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(work, range(32)))
    """)
    assert "100%" in output
    assert screen(output) == [""]


def test_what_user_code_prints_stays():
    output = on_terminal("""
        streams = sys.stdout, sys.stderr
        print("unended", end="")
        with status("Outer"), progress_line("Inner") as progress:
            assert (sys.stdout, sys.stderr) == streams
            print("out")
            progress(50, 100)
            print("err", file=sys.stderr)
    """)
    unended, out, err, last = screen(output)
    assert (unended, out[-3:], err[-3:], last) == ("unended", "out", "err", "")


def test_text_is_plain_and_fits_the_terminal():
    output = on_terminal(
        r"""
        with status("[bold]{n}[/x] %s\n\x1b[A"), progress_line("long " * 40) as progress:
            progress(50, 100)
        """,
        columns=30,
    )
    assert frames(output)[0] == "[bold]{n}[/x] %s  [A..."
    assert screen(output, columns=30) == [""]


def test_the_process_is_left_as_it_was():
    on_terminal("""
        import multiprocessing, threading

        with progress_line("Averaging") as progress:
            progress(50, 100)
        assert threading.active_count() == 1
        multiprocessing.set_start_method("spawn")
    """)


def test_a_line_that_stays_is_masked_and_brings_back_only_the_newest_bar():
    output = on_terminal("""
        with plain_lines(sys.stderr, every_stage=False), status("Outer"), status("Inner"):
            tell("See https://me:hunter2@host")
    """)
    after = output.partition("\n")[2]
    assert "hunter2" not in output
    assert frames(after) == ["Inner...", "Outer..."]
    assert screen(output)[0].startswith("See https://")


def test_a_terminal_that_gives_no_size_gets_a_bar():
    assert frames(on_terminal('with status("Working"): ...', columns=0)) == ["Working..."]


def test_work_goes_on_without_tqdm():
    output = on_terminal("""
        sys.modules["tqdm"] = None
        with status("Outer"), progress_line("Inner") as progress:
            progress(50, 100)
        print("done")
    """)
    assert output == "done\r\n"


def test_work_goes_on_when_the_terminal_has_gone():
    output = on_terminal("""
        import os, pty

        ours, theirs = pty.openpty()
        sys.stderr = open(theirs, "w")
        with progress_line("Averaging") as progress:
            os.close(ours)
            progress(50, 100)
        sys.stderr = sys.__stderr__
        print("done")
    """)
    assert screen(output) == ["done", ""]


def test_a_pipe_gets_nothing_and_costs_no_import():
    script = """
        with status("Outer"), progress_line("Inner") as progress:
            progress(50, 100)
        assert "tqdm" not in sys.modules
    """
    result = subprocess.run(command(script), capture_output=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, b"", b"")


def test_a_terminal_sees_bytes_the_rate_and_the_time_left():
    output = on_terminal("""
        import time
        with progress_line("Averaging") as progress:
            time.sleep(0.1)
            progress(2_000_000_000, 8_000_000_000)
    """)
    assert re.search(r"25% .* 2.00GB of 8.00GB, [\d.]+[MG]B/s, 00:\d\d left", frames(output)[-1])


def test_a_log_gets_each_stage_and_is_reminded_of_a_slow_one(monkeypatch):
    monkeypatch.setattr(progress, "_FIRST_REMINDER_SECONDS", 0.01)
    with (
        progress.plain_lines(log := io.StringIO(), every_stage=True),
        progress.progress_line("Averaging") as report,
    ):
        report(2_000_000, 8_000_000)
        wait_for(lambda: log.getvalue().count("\n") == 2, "a reminder")
    first, reminder = log.getvalue().splitlines()
    assert first == "Averaging..."
    assert re.fullmatch(r"Averaging: 2 of 8 MB, [\d,]+ MB/s, \d+ s left...", reminder)
