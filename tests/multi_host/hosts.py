"""Simulated hosts, each with its own network and PID namespaces, home directory and sshd. `Host` requires root.

Create each `Host` inside a private network and mount namespace, as `test_self_hosted_cluster.py` does.
"""

import json
import os
import platform
import signal
import subprocess
import sys
from pathlib import Path

import psutil

SUBNET = "192.0.2"  # 192.0.2.0/24 is reserved for documentation, and cluster-own.yaml uses it.


def run_shell_script(script):
    subprocess.run(["bash", "-ec", script], check=True)


def build_namespace_prefix(*flags):
    """Return a command prefix for new PID and mount namespaces. A shell runs as PID 1 to reap orphaned processes."""
    return ["unshare", *flags, "--pid", "--fork", "--mount-proc", "--kill-child", "bash", "-c", '"$@"; exit $?', "-"]


def prepare_home_directory(home):
    """Return shell commands that set root's home directory to `home` and mount a private /tmp/ray."""
    (home / "ray").mkdir(parents=True, exist_ok=True)
    users = [line for line in Path("/etc/passwd").read_text().splitlines() if not line.startswith("root:")]
    (home / "passwd").write_text("\n".join([f"root:x:0:0::{home}:/bin/bash", *users, ""]))
    return f"mount --bind {home}/passwd /etc/passwd; mkdir -p /tmp/ray /run/sshd; mount --bind {home}/ray /tmp/ray"


def create_bridge_network(client_home):
    run_shell_script(
        f"ip link set lo up; ip link add hub type bridge; ip addr add {SUBNET}.1/24 dev hub; ip link set hub up"
    )
    # The test network has no DNS server, so /etc/resolv.conf is masked.
    run_shell_script(f"{prepare_home_directory(client_home)}; mount --bind /dev/null /etc/resolv.conf")
    run_shell_script(f"mkdir {client_home}/.ssh; ssh-keygen -q -t ed25519 -N '' -f {client_home}/.ssh/headsweep")


def prepare_offline_install(base, wheels):
    """Return the environment variables with which a host installs Python and packages from local directories."""
    archive = base / "python.tar.gz"
    ignored = ["--exclude=site-packages/*", "--exclude=__pycache__"]
    subprocess.run(
        [
            "tar",
            "-C",
            sys.base_prefix,
            *ignored,
            "--transform=s,^\\.,python,S",
            "-I",
            "gzip -1",
            "-cf",
            archive,
            "./bin",
            "./lib",
        ],
        check=True,
    )
    major, minor, patch = sys.version_info[:3]
    build = {"name": "cpython", "arch": {"family": platform.machine(), "variant": None}, "os": "linux", "libc": "gnu"}
    build |= {"major": major, "minor": minor, "patch": patch, "prerelease": "", "url": archive.as_uri(), "sha256": None}
    (base / "pythons.json").write_text(json.dumps({"own": build | {"variant": None}}))
    (base / "uv.toml").write_text(f'no-index = true\nfind-links = ["{wheels}"]\n')
    return {
        "PATH": "/usr/bin:/bin",
        "PIP_NO_INDEX": 1,
        "PIP_FIND_LINKS": wheels,
        "UV_CONFIG_FILE": base / "uv.toml",
        "UV_TORCH_BACKEND": "",
        "UV_CACHE_DIR": base / "uv",
        "UV_PYTHON_DOWNLOADS_JSON_URL": base / "pythons.json",
    }


class Host:
    def __init__(self, number, home, public_key, settings=None, daemons=""):
        """Start the host with the environment variables `settings`, and run the commands `daemons` before sshd."""
        self.address, self.home = f"{SUBNET}.{number}", home
        mount_commands = prepare_home_directory(home)
        (home / ".bash_profile").write_text(". ~/.bashrc\n")
        (home / ".bashrc").write_text("".join(f"export {name}={value}\n" for name, value in (settings or {}).items()))
        run_shell_script(f"ssh-keygen -q -t ed25519 -N '' -f {home}/host_key")
        options = f"-o AuthorizedKeysFile={public_key} -o StrictModes=no -o PidFile=none -o UsePAM=yes"
        startup_script = f"""{mount_commands}; hostname host{number}; echo ready; read
            ip link set lo up; ip addr add {self.address}/24 dev eth0; ip link set eth0 up
            ip route add default via {SUBNET}.1
            {daemons}
            /usr/sbin/sshd -D -f /dev/null -h {home}/host_key {options} & wait"""
        flags = ["--net", "--pid", "--mount", "--uts", "--fork", "--mount-proc", "--kill-child"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(["unshare", *flags, "bash", "-ec", startup_script], **pipes)
        self._process.stdout.readline()
        link = f"link{number}"
        run_shell_script(
            f"ip link add {link} type veth peer name eth0 netns {self._process.pid}; ip link set {link} master hub up"
        )
        self._process.stdin.write(b"\n")
        self._process.stdin.flush()

    @property
    def root(self):
        return Path(f"/proc/{self._process.pid}/root")

    def is_process_running(self, name):
        children = psutil.Process(self._process.pid).children(recursive=True)
        return any(name in " ".join(child.as_dict(["cmdline"])["cmdline"] or []) for child in children)

    def kill_host(self):
        os.kill(self._process.pid, signal.SIGKILL)
