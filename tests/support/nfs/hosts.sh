#!/bin/bash
# Turns the emulated machine into a cluster: hosts.sh KERNEL_FOLDER HOST...
# The machine itself is the server. Each other host is a set of namespaces, with an NFS client of its own.
set -euo pipefail
[ -f /etc/shares ] || { echo "this is only for the emulated machine" >&2; exit 1; }
kernel=$1
shift

prepare_system() {
  mkdir -p /dev/{pts,shm} /run/{hosts,munge,rpcbind} /var/{log,spool,tmp} /tmp /nfs
  chmod 1777 /tmp /var/tmp
  ln -s /run /var/run
  ln -s /proc/self/fd /dev/fd
  ln -s /proc/self/mounts /etc/mtab
  ln -s fd/0 /dev/stdin
  ln -s fd/1 /dev/stdout
  ln -s fd/2 /dev/stderr
  mount -t devpts pts /dev/pts
  printf '#!/bin/sh\nexec /sbin/modprobe --dirname "%s" "$@"\n' "$kernel" >/run/modprobe
  chmod +x /run/modprobe
  echo /run/modprobe >/proc/sys/kernel/modprobe
  /run/modprobe --all ext4 nfsd nfsv3 nfsv4 bridge veth fuse overlay
  chmod 666 /dev/fuse
  # Slurm expects the groups that systemd would have made.
  mount -t cgroup2 cgroup2 /sys/fs/cgroup
  mkdir /sys/fs/cgroup/system.slice
  for group in /sys/fs/cgroup{,/system.slice}; do
    echo +cpu +cpuset +memory +pids >"$group/cgroup.subtree_control"
  done
  hostname server
  ip link set lo up
  ip link add lan up type bridge
  ip address add "$(address server)/24" dev lan
  ip address add "$(address files)/32" dev lan
}

address() { sed -n "s/ $1\$//p" /etc/hosts; }

serve_files() {
  mkdir -p /export/{fine,coarse} /var/lib/nfs/v4recovery
  touch /var/lib/nfs/{etab,rmtab} /etc/exports
  mount /dev/vda /export/fine
  mount /dev/vdb /export/coarse
  mount -t nfsd nfsd /proc/fs/nfsd
  echo 10 >/proc/fs/nfsd/nfsv4gracetime
  exportfs -o ro,fsid=0,no_subtree_check '*:/export'
  exportfs -o rw,fsid=1,no_subtree_check '*:/export/fine'
  exportfs -o rw,fsid=2,no_subtree_check '*:/export/coarse'
  rpcbind
  rpc.mountd
  rpc.nfsd 4
}

add_host() {
  local host=$1 folder
  unshare --net --uts --mount sh -c "echo \$\$ >/run/hosts/$host; exec sleep infinity" &
  until [ -s "/run/hosts/$host" ]; do sleep 0.05; done
  ip link add "$host" up master lan type veth peer name eth0 netns "$(<"/run/hosts/$host")"
  # What this machine shows us may itself lie in /tmp.
  mkdir -m 1777 "/run/tmp-$host"
  while read -r folder; do
    if [[ $folder == /tmp/* ]]; then
      mkdir -p "/run/tmp-$host/${folder#/tmp/}"
      on "$host" mount --bind "$folder" "/run/tmp-$host/${folder#/tmp/}"
    fi
  done </etc/shares
  on "$host" sh -ec "hostname $host
    ip link set lo up
    ip link set eth0 up
    ip address add $(address "$host")/24 dev eth0
    umount /export/fine /export/coarse
    mount -t tmpfs shm /dev/shm
    mount --rbind /run/tmp-$host /tmp"
}

on() { nsenter --target "$(<"/run/hosts/$1")" --net --uts --mount "${@:2}"; }

prepare_system
serve_files
(umask 077 && head -c 128 /dev/urandom >/run/munge.key)
munged --force --key-file /run/munge.key --log-file /var/log/munged.log --seed-file /run/munge.seed
slurmctld
for host in "$@"; do
  add_host "$host"
  [ "$host" = login ] || on "$host" slurmd -N "$host"
done
