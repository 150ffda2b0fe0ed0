"""One emulated Linux machine with no network device, and a way to run commands in it.

It has no system of its own: it sees /usr, this Python and this checkout read-only, at their usual paths.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import Future
from itertools import count
from pathlib import Path

from support.needs import lacking, require

HERE = Path(__file__).resolve().parent
CHECKOUT = HERE.parents[2]
KERNEL = Path(sys.prefix).resolve() / "guest-kernel"
BOOT_SECONDS = 600
PROGRAMS = {
    "qemu-system-x86_64": "qemu-system-x86",
    "busybox": "busybox-static",
    "depmod": "kmod",
    "mkfs.ext4": "e2fsprogs",
    "setpriv": "util-linux",
}
EARLY_MODULES = ("virtio_pci", "virtio_blk", "virtio_console", "9pnet_virtio", "9p")
# What programs in /usr look for in /etc. Nothing else of it is shown.
FROM_ETC = ("alternatives", "ld.so.cache", "localtime", "netconfig", "protocols", "rpc", "services")

INIT = """#!/busybox sh
set -e
/busybox mkdir /bin /new
/busybox --install -s /bin
for module in /modules/*; do insmod "$module"; done
mount -t tmpfs -o mode=755 root /new
mv /etc /new/etc
cd /new
number=0
while read -r folder; do
    mkdir -p ".$folder"
    mount -t 9p -o ro,cache=loose,msize=512000 "share$number" ".$folder"
    number=$((number + 1))
done <etc/shares
ln -s usr/bin usr/sbin usr/lib usr/lib64 .
mkdir dev proc sys
mount -t devtmpfs dev dev
mount -t proc proc proc
mount -t sysfs sys sys
exec switch_root /new /bin/sh -c {agent}
"""


def unpack_kernel():
    """Debian's kernel and its modules. Installing the package would change how this machine boots."""
    if not KERNEL.exists():
        require("apt-get", "the emulated machine runs Debian's kernel")
        with tempfile.TemporaryDirectory(dir=KERNEL.parent) as folder:
            listed = subprocess.run(
                ["apt-cache", "depends", "linux-image-amd64"], capture_output=True, text=True
            )
            package = re.findall(r"linux-image-\d\S+", listed.stdout)[:1]
            download = ["apt-get", "download", "-qq", *package]
            if not package or subprocess.run(download, cwd=folder, capture_output=True).returncode:
                lacking("cannot download Debian's linux-image-amd64; try `apt-get update`")
            tree = Path(folder, "tree")
            subprocess.run(["dpkg-deb", "--extract", next(Path(folder).glob("*.deb")), tree], check=True)
            if not (tree / "lib").exists():
                (tree / "lib").symlink_to("usr/lib")
            subprocess.run(["depmod", "--basedir", tree, *os.listdir(tree / "lib/modules")], check=True)
            tree.rename(KERNEL)
    return next(KERNEL.glob("boot/vmlinuz-*"))


class Machine:
    """`disks` has the options of mkfs.ext4 for /dev/vda, /dev/vdb and so on. `shown` are further folders."""

    def __init__(self, disks, shown=()):
        if os.uname().machine != "x86_64":
            lacking("the emulated machine runs this one's programs, which must be for x86-64")
        for program, package in PROGRAMS.items():
            require(program, f"it is in Debian's {package}")
        folders = {Path(path).resolve() for path in ("/usr", sys.base_prefix, sys.prefix, CHECKOUT, *shown)}
        self.shares = sorted(path for path in folders if folders.isdisjoint(path.parents))
        self._disks = disks
        self._numbers = count(1)
        self._awaited = {0: Future()}  # the agent's greeting
        self._lock = threading.Lock()

    def __enter__(self):
        kernel = unpack_kernel()
        self._folder = Path(tempfile.mkdtemp(prefix="hpcwdl-machine-"))
        argv = ["qemu-system-x86_64", "-nodefaults", "-nic", "none", "-display", "none", "-no-reboot"]
        argv += ["-accel", "tcg", "-smp", "1", "-m", "3G", "-kernel", kernel, "-initrd", self._initramfs()]
        # With programs at fixed addresses, QEMU need not translate them again each time they start.
        argv += ["-append", "console=ttyS0 quiet panic=-1 mitigations=off norandmaps"]
        argv += ["-serial", "file:console"]
        argv += ["-device", "virtio-serial", "-chardev", "stdio,id=agent,signal=off"]
        argv += ["-device", "virtserialport,chardev=agent"]
        for number, folder in enumerate(self.shares):
            share = f"local,path={folder},mount_tag=share{number}"
            argv += ["-virtfs", f"{share},readonly=on,security_model=none,multidevs=remap"]
        for number, options in enumerate(self._disks):
            disk = self._folder / f"disk{number}"
            subprocess.run(["mkfs.ext4", "-q", *options, disk, "1G"], check=True, capture_output=True)
            argv += ["-drive", f"file={disk.name},format=raw,if=virtio,cache=unsafe"]
        self._qemu = subprocess.Popen(
            ["setpriv", "--pdeathsig", "KILL", *argv],
            cwd=self._folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        greeting = self._awaited[0]
        threading.Thread(target=self._read_answers, daemon=True).start()
        try:
            greeting.result(BOOT_SECONDS)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._qemu.kill()
        self._qemu.wait()
        shutil.rmtree(self._folder)

    def start(self, argv, stdin=b""):
        """Starts a command as root. The future gives a CompletedProcess."""
        with self._lock:
            self._awaited[number := next(self._numbers)] = future = Future()
            order = [number, list(map(str, argv)), stdin.decode("latin-1")]
            self._qemu.stdin.write(json.dumps(order).encode() + b"\n")
            self._qemu.stdin.flush()
        return future

    def _read_answers(self):
        console = self._folder / "console"
        for line in self._qemu.stdout:
            number, *result = json.loads(line)
            self._awaited.pop(number).set_result(subprocess.CompletedProcess(*result))
        for future in list(self._awaited.values()):
            said = console.read_text(errors="replace")[-3000:] if console.exists() else ""
            future.set_exception(AssertionError(f"the emulated machine has stopped:\n{said}"))

    def _initramfs(self):
        tree = self._folder / "initramfs"
        (tree / "modules").mkdir(parents=True)
        (tree / "etc").mkdir()
        shutil.copy(shutil.which("busybox"), tree)
        modprobe = ["modprobe", "--dirname", KERNEL, "--set-version", *os.listdir(KERNEL / "lib/modules")]
        steps = subprocess.check_output([*modprobe, "--show-depends", "--all", *EARLY_MODULES], text=True)
        for number, module in enumerate(dict.fromkeys(re.findall(r"insmod (\S+)", steps))):
            shutil.copy(module, tree / f"modules/{number:02}")
        subprocess.run(["cp", "-a", *(f"/etc/{name}" for name in FROM_ETC), tree / "etc"], check=True)
        (tree / "etc/shares").write_text("".join(f"{folder}\n" for folder in self.shares))
        # The shell stays as the first process, to collect orphans.
        agent = shlex.join([os.path.realpath(sys.executable), "-I", "-S", str(HERE / "agent.py")]) + "; exit"
        (tree / "init").write_text(INIT.format(agent=shlex.quote(agent)))
        (tree / "init").chmod(0o755)
        names = "".join(f"{path.relative_to(tree)}\n" for path in sorted(tree.rglob("*")))
        with open(archive := self._folder / "initramfs.cpio", "wb") as stream:
            pack = ["busybox", "cpio", "-o", "-H", "newc", "-R", "0:0"]
            subprocess.run(
                pack, cwd=tree, input=names.encode(), stdout=stream, stderr=subprocess.PIPE, check=True
            )
        return archive
