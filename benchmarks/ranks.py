"""Training under torchrun: two ranks against one, and across two network namespaces."""

import argparse
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks.harness import print_header, print_machine, print_row, run_python
from vecpg.runs.folder import read_summary

_TORCHRUN = ["-m", "torch.distributed.run"]


def steps_per_second(
    ranks: int, algo: str, env_id: str = "Hopper-v5", steps: int = 102_400
) -> float:
    """The training rate of all ranks together, with one core for each."""
    launcher = [*_TORCHRUN, "--standalone", "--nproc-per-node", str(ranks)]
    flags = f"--env-id {env_id} --algo {algo} --total-timesteps {steps}"
    flags += " --cores 1 --eval-episodes 0 --no-curves"
    with tempfile.TemporaryDirectory() as folder:
        run_python([*launcher, "-m", "vecpg", "train", *flags.split(), "--run-dir", folder])
        return read_summary(Path(folder))["steps_per_second"]


def scaling() -> None:
    print_header("steps/s", "one rank", "two ranks", "ratio")
    for algo in ("ppo", "reinforce"):
        pairs = [(steps_per_second(1, algo), steps_per_second(2, algo)) for _ in range(3)]
        one, two = map(statistics.median, zip(*pairs, strict=True))
        print_row(algo.upper(), f"{one:,.0f}", f"{two:,.0f}", f"{two / one:.2f}")


def namespaces() -> None:
    """Train on two hosts that share only a virtual cable. It needs Linux, iproute2 and root."""

    def ip(command: str) -> None:
        subprocess.run(["ip", *command.split()], check=True)

    with ExitStack() as stack:
        for host in range(2):
            ip(f"netns add vecpg{host}")
            stack.callback(ip, f"netns delete vecpg{host}")
        ip("link add cable netns vecpg0 type veth peer name cable netns vecpg1")
        folders, launchers = [], []
        for host in range(2):
            ip(f"-n vecpg{host} address add 10.77.0.{host + 1}/24 dev cable")
            ip(f"-n vecpg{host} link set cable up")
            ip(f"-n vecpg{host} link set lo up")
            folders.append(Path(stack.enter_context(tempfile.TemporaryDirectory())))
            in_namespace = f"ip netns exec vecpg{host} env GLOO_SOCKET_IFNAME=cable".split()
            flags = f"--nnodes 2 --node-rank {host} --master-addr 10.77.0.1 -m vecpg train"
            command = [*in_namespace, sys.executable, *_TORCHRUN, *flags.split(), "--cores", "1"]
            launchers.append(subprocess.Popen([*command, "--run-dir", "run"], cwd=folders[-1]))
            stack.callback(launchers[-1].terminate)
        if any(launcher.wait(300) for launcher in launchers):
            sys.exit("Failed: a launcher exited with an error")
        if any(folders[1].iterdir()):
            sys.exit("Failed: rank 1 wrote a file")
        summary = read_summary(folders[0] / "run")
    print(f"{summary['ranks']} ranks trained one policy to a return of {summary['eval_return']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["scaling", "namespaces"])
    check = {"scaling": scaling, "namespaces": namespaces}[parser.parse_args().check]
    print_machine()
    check()


if __name__ == "__main__":
    main()
