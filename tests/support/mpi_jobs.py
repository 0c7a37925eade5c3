"""Starting the program under a real mpirun."""

import contextlib
import os
import shutil
import subprocess

import pytest

MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
LOOPBACK = ["--mca", "btl", "self,vader", "--mca", "pml", "ob1", "--mca", "oob_tcp_if_include", "lo"]


def launch(mbridge, ranks, *words, how=LOOPBACK, prefix=()):
    command = [*prefix, *MPIRUN, *how, "-n", str(ranks), *mbridge.command(*words)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(process, status=0):
    output, messages = process.communicate(timeout=60)
    assert (process.returncode != 0) == bool(status), messages
    return output, messages


@contextlib.contextmanager
def two_hosts():
    """Two network namespaces of our own, joined by a cable and to nothing else. Each is named by its address."""
    hosts = [f"10.{200 + os.getpid() % 50}.{os.getpid() // 50 % 250}.{number}" for number in (1, 2)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", hosts[0]], capture_output=True).returncode:
        pytest.skip("making a network namespace needs root and iproute2")
    try:
        steps = [f"netns add {hosts[1]}", f"link add cable netns {hosts[0]} type veth peer name cable netns {hosts[1]}"]
        for host in hosts:
            steps += [
                f"-n {host} {step}" for step in (f"addr add {host}/24 dev cable", "link set cable up", "link set lo up")
            ]
        for step in steps:
            subprocess.run(["ip", *step.split()], check=True)
        yield hosts
    finally:
        for host in hosts:
            subprocess.run(["ip", "netns", "delete", host])


def run_on_two_hosts(mbridge, ranks, words, folder):
    agent = folder / "agent"  # stands in for ssh
    agent.write_text(
        '#!/bin/sh\nhost=$1; shift\nexec ip netns exec "$host" unshare --uts sh -c "hostname second; $*"\n'
    )
    agent.chmod(0o755)
    settings = {"plm_rsh_agent": str(agent), "btl": "self,tcp", "pml": "ob1"}
    settings |= {"oob_tcp_if_include": "cable", "btl_tcp_if_include": "cable"}
    with two_hosts() as hosts:
        how = ["--host", ",".join(f"{host}:{ranks // 2}" for host in hosts), "--display-map"]
        how += [word for setting in settings.items() for word in ("--mca", *setting)]
        process = launch(mbridge, ranks, *words, how=how, prefix=["ip", "netns", "exec", hosts[0]])
        assert f"Data for node: {hosts[1]}" in finish(process)[0]
