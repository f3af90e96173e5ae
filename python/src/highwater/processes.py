"""Child processes that cannot outlive this one."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence

# However this process ends, the pipe closes, and the leader kills its group.
_LEADER = "import os, signal, sys; sys.stdin.read(); os.killpg(os.getpid(), signal.SIGKILL)"


class ProcessGroup:
    """A process group that is killed when it is closed, or when this process dies."""

    def __init__(self) -> None:
        command = [sys.executable, "-I", "-S", "-c", _LEADER]
        self._leader = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, process_group=0)
        self._members: list[subprocess.Popen[bytes]] = []

    def spawn(self, command: Sequence[str], environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
        member = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, process_group=self._leader.pid)
        self._members.append(member)
        return member

    def close(self) -> None:
        # The leader has not been waited for, so the group's id cannot have passed to another.
        os.killpg(self._leader.pid, signal.SIGKILL)
        self._leader.communicate()
        for member in self._members:
            # It may have moved to a group of its own.
            member.kill()
            member.wait()
