import subprocess
import threading


class Interruption:
    """A sync that is held up at one of a server's steps, and then gets a signal."""

    def __init__(self, command, server, step, number):
        arrived, self.go_on = threading.Event(), threading.Event()
        server.faults.setdefault(step, []).insert(0, lambda: (arrived.set(), self.go_on.wait(60)))
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        assert arrived.wait(60)
        self.process.send_signal(number)
        self.notice = next(line for line in self.process.stderr if line.startswith("warning"))

    def finish(self):
        self.go_on.set()
        self.log = self.process.communicate(timeout=60)[1]
        return self.process.returncode
