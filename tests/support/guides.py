"""Following a guide as its reader would: saving its files, and typing its commands in order."""

import os
import re
import shlex
import subprocess
from pathlib import Path

from support.servers import BIN

GUIDES = Path(__file__).parents[2] / "docs/guides"


class Guide:
    def __init__(self, name, cli):
        os.environ["PATH"] = f"{BIN}:{os.environ['PATH']}"
        self.cli, self.files, self.commands = cli, {}, []
        for language, text in re.findall(r"```(\w+)\n(.*?)```", (GUIDES / name).read_text(), re.S):
            if language == "sh":
                self.commands += text.replace("\\\n", "").splitlines()
            elif named := re.match(r"# (\S+\.\w+)\n", text):
                self.files[named[1]] = text
                Path(named[1]).write_text(text)

    def take(self, start):
        """Return the next command, which must start like this."""
        command = self.commands.pop(0)
        assert command.startswith(start), command
        return os.path.expandvars(command)

    def run(self, start, env=None):
        """Run the next command. Without `env`, ours run in this process, which is faster."""
        command = self.take(start)
        if command.startswith("avgtasks") and env is None:
            done = self.cli(*shlex.split(command, comments=True)[1:])
            assert done.status == 0, done.out + done.err
            return done.out + done.err
        done = subprocess.run(
            command, shell=True, env=env, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr
