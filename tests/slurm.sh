#!/usr/bin/env bash
# tests/slurm.sh COMMAND...  runs a command beside a real SLURM of two nodes, and then ends it.
#
# It needs root, and Debian's slurmctld, slurmd, munge and iproute2. The daemons live in namespaces
# of their own, where loopback is the only network, and they die with the command.
set -euo pipefail
if [[ $$ != 1 ]]; then
  exec unshare --net --uts --pid --mount-proc --fork --kill-child "$0" "$@"
fi
ip link set lo up
# The resolver offers IPv4 only if an address other than 127.0.0.1 exists.
ip address add 127.0.0.2/8 dev lo
# The first node is reached by an address that its name does not have, as on a second network card.
ip address add 192.0.2.1/32 dev lo
# The nodes' own name resolves to nothing, so whatever goes by it fails.
hostname unlisted

state=$(mktemp -d)
trap 'rm -rf "$state"' EXIT
export SLURM_CONF=$state/slurm.conf
cat >"$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=unlisted(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$state/munge.socket,cred_expire=5
StateSaveLocation=$state
SlurmdSpoolDir=$state/spool_%n
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/%n.pid
SlurmctldLogFile=$state/slurmctld.log
SlurmdLogFile=$state/%n.log
ProctrackType=proctrack/linuxproc
MpiDefault=none
MailProg=/bin/true
SchedulerParameters=sched_interval=2
NodeName=one NodeHostname=unlisted NodeAddr=192.0.2.1 Port=17001
NodeName=two NodeHostname=unlisted NodeAddr=127.0.0.1 Port=17002
PartitionName=all Nodes=ALL Default=YES
CONF
(umask 077 && head -c 128 /dev/urandom >"$state/munge.key")
munged --force --key-file="$state/munge.key" --socket="$state/munge.socket" \
  --pid-file="$state/munge.pid" --log-file="$state/munge.log" --seed-file="$state/munge.seed"
slurmctld
slurmd -N one
slurmd -N two
for _ in {1..60}; do
  if [[ $(sinfo -h -t idle -o %D) == 2 ]]; then
    "$@"
    exit
  fi
  sleep 1
done
tail "$state"/*.log
exit 1
