"""Separate hosts on one machine: network namespaces on a bridge, with no route to anything else.

Each has its own name, processes, home, cache and temporary folder. They need root, `ip`, `nft` and `unshare`.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from uuid import uuid4

import pytest

from metasched.cache import CACHE_VARIABLE
from metasched.runners.ray_farm import loopback_settings

PREFIX = "10.0.0."
ROOT = Path(__file__).parent.parent
_SECONDS = 240

# Even with --node-ip-address, Ray asks the kernel which of its addresses leads to a public DNS server.
# Each Python process of a host imports this first, so that Ray asks about the head instead.
_SITE = f"""
import sys
from importlib.machinery import PathFinder


class Finder:
    def find_spec(self, name, path, target=None):
        if name != "ray._common.network_utils":
            return None
        spec = PathFinder.find_spec(name, path)
        run = spec.loader.exec_module

        def patched(module):
            run(module)
            ask = module.node_ip_address_from_perspective
            module.node_ip_address_from_perspective = lambda address=None: ask(address or "{PREFIX}1:6379")

        spec.loader.exec_module = patched
        return spec


sys.meta_path.insert(0, Finder())
"""


def _run(*command, **keywords):
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True, **keywords).stdout


class Host:
    """`folder` is its own disk as seen from outside. Within, that has the same path on every host."""

    def __init__(self, network, number):
        self.name, self.address, self._network = f"host{number}", f"{PREFIX}{number}", network
        self.folder, self._namespace = network.folder / self.name, f"{network.name}-{number}"
        self.folder.mkdir()
        _run("ip", "netns", "add", self._namespace)
        network.stack.callback(_run, "ip", "netns", "delete", self._namespace)
        ours, switch = ("ip", "-n", self._namespace), ("ip", "-n", network.name)
        _run(*switch, "link", "add", self.name, "type", "veth", "peer", "eth0", "netns", self._namespace)
        _run(*switch, "link", "set", self.name, "master", "lan", "up")
        _run(*ours, "address", "add", f"{self.address}/24", "dev", "eth0")
        for link in "lo", "eth0":
            _run(*ours, "link", "set", link, "up")
        mounts = {self.folder: network.own, network.folder / "hosts": "/etc/hosts", "/dev/null": "/etc/resolv.conf"}
        steps = [f"hostname {self.name}", *(f"mount --bind {a} {b}" for a, b in mounts.items()), "echo", "exec cat"]
        own = "unshare", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"
        # All its processes end with the first, and that ends with our end of its input.
        self._first = subprocess.Popen(
            ["ip", "netns", "exec", self._namespace, *own, "sh", "-ec", "; ".join(steps)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        network.stack.callback(self._stop)
        assert self._first.stdout.readline(), f"{self.name} did not start"
        self._pid = Path(f"/proc/{self._first.pid}/task/{self._first.pid}/children").read_text().strip()
        settings = loopback_settings(self.folder) | {"HOME": str(network.own)}
        del settings["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]  # under which no node joins another
        kept = {
            key: value for key, value in os.environ.items() if not key.startswith("RAY_") and "PROXY" not in key.upper()
        }
        self.environment = kept | settings
        self.environment |= {
            "TMPDIR": str(network.own),
            CACHE_VARIABLE: str(network.own / "cache"),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": f"{network.folder / 'site'}:{ROOT}",
        }

    def start(self, line, **variables):
        """Begins a line of the shell in its home."""
        inside = ["nsenter", "--target", self._pid, "--net", "--mount", "--uts", "--pid"]
        traced = self._network.tracer(self) if self._network.is_traced else []
        # To a file, since a pipe would stay open in the daemons that the line leaves behind.
        with tempfile.NamedTemporaryFile(dir=self._network.folder, suffix=".log", delete=False) as log:
            process = subprocess.Popen(
                [*inside, *traced, "sh", "-ec", f"cd; {line}"],
                env=self.environment | variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        return Command(process, Path(log.name))

    def run(self, line, **variables):
        return self.start(line, **variables).output()

    def cut_off(self, percent=100):
        """It loses this share of its packets, in each direction."""
        some = f"numgen random mod 100 < {percent} " if percent < 100 else ""
        chains = "".join(
            f"chain {hook} {{ type filter hook {hook} priority 0; {key} eth0 {some}drop; }}\n"
            for hook, key in (("input", "iifname"), ("output", "oifname"))
        )
        _run("ip", "netns", "exec", self._namespace, "nft", "-f", "-", input=f"table inet faults {{\n{chains}}}\n")

    def reconnect(self):
        _run("ip", "netns", "exec", self._namespace, "nft", "flush", "ruleset")

    def kill(self):
        """As by a loss of power: its peers hear nothing more, not even that its connections have closed."""
        _run("ip", "-n", self._network.name, "link", "set", self.name, "down")
        self._stop()

    def _stop(self):
        self._first.stdin.close()
        self._first.stdout.close()
        self._first.wait(_SECONDS)


class Command:
    def __init__(self, process, log):
        self._process, self._log = process, log

    @property
    def is_running(self):
        return self._process.poll() is None

    def output(self, status=0):
        """Waits for its end."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_SECONDS)
        text = self._log.read_text(errors="replace")
        assert self._process.returncode == status, f"{self._process.args[-1]} gave {self._process.returncode}:\n{text}"
        return text


class Network:
    def __init__(self, stack, is_traced):
        # Short, since Ray makes its sockets far below, and the path of a socket has at most 107 bytes.
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="", dir="/tmp")))
        self.name, self.own, self.stack = f"ms{self.folder.name}", self.folder / "own", stack
        self.is_traced, self.hosts = is_traced, []
        for folder in self.own, self.folder / "site":
            folder.mkdir()
        (self.folder / "site/sitecustomize.py").write_text(_SITE)
        (self.folder / "hosts").write_text(
            "127.0.0.1 localhost\n" + "".join(f"{PREFIX}{n} host{n}\n" for n in range(1, 9))
        )
        _run("ip", "netns", "add", self.name)
        stack.callback(_run, "ip", "netns", "delete", self.name)
        _run("ip", "-n", self.name, "link", "add", "lan", "up", "type", "bridge")

    def add_host(self):
        self.hosts.append(Host(self, len(self.hosts) + 1))
        return self.hosts[-1]

    def tracer(self, host):
        """It goes on following the daemons after the command has ended. Tracers that shared a file would mix lines."""
        calls, path = "trace=bind,connect,sendto,sendmsg,sendmmsg", self.folder / f"{host.name}-{uuid4()}.calls"
        return ["strace", "-DD", "-f", "--seccomp-bpf", "-qq", "-s", "0", "-e", calls, "-o", str(path)]

    def traced_calls(self):
        return "\n".join(path.read_text() for path in self.folder.glob("*.calls"))


@contextmanager
def network(is_traced=False):
    """Skips the test where hosts cannot be made."""
    for tool in "ip", "nft", "unshare", "nsenter", *["strace"] * is_traced:
        if not shutil.which(tool):
            pytest.skip(f"separate hosts need {tool}")
    with ExitStack() as stack:
        try:
            made = Network(stack, is_traced)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make network namespaces: {error.stderr.strip()}")
        yield made
