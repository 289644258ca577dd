# shellcheck shell=bash
# A private one-node Slurm on the loopback address, from Debian's slurm-wlm and munge. Needs root.

start_slurm() {
  SLURM_HOME=$(mktemp -d)
  export SLURM_CONF=$SLURM_HOME/slurm.conf
  local port=${SLURM_PORT:-16817} host
  host=$(hostname -s)
  mkdir "$SLURM_HOME/state" "$SLURM_HOME/spool"
  cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=$host(127.0.0.1)
SlurmctldPort=$port
SlurmdPort=$((port + 1))
SlurmUser=root
AuthInfo=socket=$SLURM_HOME/munge.socket
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
StateSaveLocation=$SLURM_HOME/state
SlurmdSpoolDir=$SLURM_HOME/spool
SlurmctldPidFile=$SLURM_HOME/slurmctld.pid
SlurmdPidFile=$SLURM_HOME/slurmd.pid
SlurmctldLogFile=$SLURM_HOME/slurmctld.log
SlurmdLogFile=$SLURM_HOME/slurmd.log
NodeName=$host NodeAddr=127.0.0.1 CPUs=$(getconf _NPROCESSORS_ONLN)
PartitionName=test Nodes=ALL Default=YES State=UP
END
  mungekey --create --keyfile "$SLURM_HOME/munge.key"
  munged --force --key-file "$SLURM_HOME/munge.key" --socket "$SLURM_HOME/munge.socket" \
    --pid-file "$SLURM_HOME/munged.pid" --log-file "$SLURM_HOME/munged.log" --seed-file "$SLURM_HOME/munged.seed"
  slurmctld
  slurmd
  for _ in $(seq 60); do
    if [ "$(sinfo --noheader --format=%t)" = idle ]; then return; fi
    sleep 1
  done
  tail "$SLURM_HOME"/*.log >&2
  return 1
}

stop_slurm() {
  local pid_file
  for pid_file in "$SLURM_HOME"/{slurmd,slurmctld,munged}.pid; do
    if [ -s "$pid_file" ]; then kill "$(cat "$pid_file")" || true; fi
  done
}
