"""A real Slurm: its controller on the head's host, and two compute nodes on the other."""

import os
import socket
import stat
import subprocess

from .lab import Testbed

CONFIG = """\
ClusterName=lab
SlurmctldHost={host}({controller})
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.sock
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=2
KillWait=10
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
NodeName=n[1-2] NodeHostname={host} NodeAddr={nodes} Port=[17001-17002] CPUs=2 Gres=gpu:2
PartitionName=urgent Nodes=ALL State=UP PriorityTier=2
PartitionName=scavenge Nodes=ALL State=UP PriorityTier=1 MaxTime=120
"""


class Slurm(Testbed):
    def start(self):
        folder = self.folder
        host = socket.gethostname().partition(".")[0]
        places = {"controller": self.head.address, "nodes": self.nodes.address}
        (folder / "slurm.conf").write_text(CONFIG.format(host=host, folder=folder, **places))
        for number in range(2):
            os.mknod(folder / f"gpu{number}", stat.S_IFCHR | 0o600, os.makedev(1, 3))
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
        # Nothing here uses control groups, but slurmd stops if it has to guess their version.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        self.env = {"SLURM_CONF": f"{folder}/slurm.conf", "XDG_CACHE_HOME": f"{folder}/cache"}
        self.keys = {"provider": "slurm", "partition": "scavenge"}
        self._start_munge()
        env = os.environ | self.env
        self.daemon(
            self.head, "slurmctld", "-D", env=env, ready=lambda: "UP" in self._try("scontrol ping")
        )
        for node in ("n1", "n2"):
            (folder / node).mkdir()
            self.daemon(
                self.nodes,
                *("slurmd", "-D", "-N", node),
                env=env,
                ready=lambda node=node: "idle\n" in self._try(f"sinfo -h -n {node} -o %T"),
            )

    def _start_munge(self):
        files = {kind: self.folder / f"munge.{kind}" for kind in ("key", "pid", "seed", "log")}
        files["key"].touch(0o600)
        files["key"].write_bytes(os.urandom(128))
        listener = self.folder / "munge.sock"
        options = [f"--{kind}-file={path}" for kind, path in files.items()]
        # --force, since pytest's folders are private and munge wants its socket open to all.
        options += [f"--socket={listener}", "--force"]
        self.daemon(self.head, "munged", "-F", *options, ready=listener.exists)

    def _try(self, command):
        env = os.environ | self.env
        return subprocess.run(command.split(), env=env, capture_output=True, text=True).stdout

    def ask(self, *command):
        return subprocess.check_output(command, env=os.environ | self.env, text=True).strip()

    def field(self, name, code):
        return self.ask("squeue", "-h", "-t", "all", "-n", name, "-o", code)

    def rented(self):
        return self.ask("squeue", "--noheader", "--partition=scavenge")

    def preempt(self, name):
        """Ask for the whole of its machine, from a partition that outranks it."""
        where = f"--nodelist={self.field(name, '%N')}"
        self.ask("sbatch", "-p", "urgent", "-c", "2", where, "-o", "/dev/null", "--wrap=true")
