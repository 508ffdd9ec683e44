"""Follows docs/tutorial.md, and compares what each command prints."""

import os
import re
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
from support.servers import BIN, Process, wait_for

PAGE = Path(__file__).parents[2] / "docs/tutorial.md"
# The page shows this for the reader's folder.
FOLDER = "/home/you/tutorial"


def without_numbers(text):
    """The words, without what depends on the machine: numbers, ids and the widths of columns."""
    return re.sub(r"\b[0-9a-f]{32}\b|[\d.:-]*\d", "N", text).split()


class Reader:
    def __init__(self, background, prefect):
        self.background, self.prefect = background, prefect

    def follow(self, block):
        """Do what a block says, and return it as it would read today."""
        language, text = block[1], block[2]
        if language == "console":
            commands = re.findall(r"^\$ (.*)", text, re.M)
            text = "".join(f"$ {command}\n{self.run(command)}" for command in commands)
        else:
            adds, name = re.match(r"# (add to )?(\S+)", text).groups()
            with open(name, "a" if adds else "w") as file:
                file.write(text)
        return f"```{language}\n{text}```"

    def run(self, command):
        if command.endswith("&"):
            process = self.background.enter_context(Process(["sh", "-c", command[:-1]], "."))
            wait_for(lambda: "line" in [d.name for d in self.prefect.read_deployments()], command)
            return process.log.read_text().splitlines()[0] + "\n"
        done = subprocess.run(command, shell=True, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        return done.stdout.replace(str(Path.cwd()), FOLDER)


@pytest.mark.long
def test_the_tutorial(prefect):
    os.environ.update(PATH=f"{BIN}:{os.environ['PATH']}", PREFECT_RUNNER_POLL_FREQUENCY="1")
    with ExitStack() as background:
        follow = Reader(background, prefect).follow
        today = re.sub(r"```(\w+)\n(.*?)```", follow, PAGE.read_text(), flags=re.S)
    Path("tutorial.md").write_text(today)
    hint = f"today's is in {Path.cwd()}/tutorial.md"
    assert without_numbers(today) == without_numbers(PAGE.read_text()), hint
    assert "line@champion is version 2 again" in today
