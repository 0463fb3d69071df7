#!/usr/bin/env bash
# A cluster on one machine: the hosts head and node1 to node4, each with its own network
# namespace and host name, on a bridge that nothing outside can reach. Needs root.
#
#   cluster.sh start DIR              munge, slurmctld and four slurmd, with all state in DIR
#   cluster.sh run DIR HOST COMMAND   for example: cluster.sh run DIR head sinfo
#   cluster.sh stop DIR
#
# Everything lives in one PID namespace, so ending its first process ends all the rest.

set -euo pipefail

action=${1:?start, run or stop}
dir=$(realpath -m "${2:?a scratch folder}")
nodes=(node1 node2 node3 node4)
export SLURM_CONF=$dir/slurm.conf PATH=$PATH:/usr/sbin:/sbin

configure() {
    # No cgroup is used. Naming this plugin keeps slurmd from asking systemd for one.
    echo CgroupPlugin=cgroup/v1 >"$dir/cgroup.conf"
    cat >"$SLURM_CONF" <<CONF
ClusterName=scratch
SlurmctldHost=head
SlurmUser=root
# A requeued job waits for its old credential to expire: two minutes by default.
AuthInfo=cred_expire=10
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/spool-%n
SlurmctldPidFile=$dir/slurmctld.pid
SlurmdPidFile=$dir/%n.pid
SlurmctldLogFile=$dir/slurmctld.log
SlurmdLogFile=$dir/%n.log
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
MessageTimeout=30
MinJobAge=3600
KillWait=30
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=node[1-4] CPUs=2
PartitionName=low Nodes=ALL Default=YES PriorityTier=1 GraceTime=600
PartitionName=high Nodes=ALL PriorityTier=2
CONF
}

on() {
    # shellcheck disable=SC2016
    nsenter --net="/run/netns/$1" unshare --uts sh -c 'hostname "$0" && exec "$@"' "$@"
}

# Runs as the first process of the new namespaces. Its mounts are invisible outside.
boot() {
    mount -t tmpfs tmpfs /run
    printf '127.0.0.1 localhost\n10.213.0.10 head\n' >"$dir/hosts"
    echo 'hosts: files' | cat - <(grep -v '^hosts:' /etc/nsswitch.conf) >"$dir/nsswitch.conf"
    hostname head
    ip link set lo up
    ip link add switch type bridge
    ip address add 10.213.0.10/24 dev switch
    ip link set switch up
    for node in "${nodes[@]}"; do
        address=10.213.0.${node#node}
        echo "$address $node" >>"$dir/hosts"
        ip netns add "$node"
        ip link add "$node" type veth peer name eth0 netns "$node"
        ip link set "$node" master switch up
        ip -n "$node" address add "$address/24" dev eth0
        ip -n "$node" link set eth0 up
        ip -n "$node" link set lo up
    done
    mount --bind "$dir/hosts" /etc/hosts
    mount --bind "$dir/nsswitch.conf" /etc/nsswitch.conf

    mkdir -m 755 /run/munge
    (umask 077 && head -c 128 /dev/urandom >/run/munge/key)
    munged --force --key-file=/run/munge/key --log-file="$dir/munged.log" \
        --pid-file=/run/munge/pid --seed-file=/run/munge/seed
    slurmctld
    for node in "${nodes[@]}"; do on "$node" slurmd -N "$node"; done
    until [[ $(sinfo -h -p low -t idle -o %D) == "${#nodes[@]}" ]]; do sleep 0.2; done
    touch "$dir/ready"
    while true; do sleep 3600; done # A shell, which reaps the orphans.
}

# Prints the first process's id, if the recorded one is still the process that `start` began.
first_process() {
    local pid
    pid=$(cat "$dir/pid") && grep -qzxF "$dir" "/proc/$pid/cmdline" && pgrep -P "$pid"
}

case $action in
start)
    mkdir -p "$dir/state" "$dir"/spool-node{1,2,3,4}
    rm -f "$dir/ready"
    configure
    setsid unshare --pid --fork --kill-child --mount-proc --net --uts \
        bash "$0" boot "$dir" </dev/null >"$dir/boot.log" 2>&1 &
    echo $! >"$dir/pid"
    until [[ -e $dir/ready ]]; do
        if ((SECONDS > 120)) || ! kill -0 $! 2>/dev/null; then
            tail "$dir"/*.log >&2
            kill -KILL $! 2>/dev/null
            exit 1
        fi
        sleep 0.2
    done
    ;;
boot) boot ;;
on) on "${@:3}" ;;
run)
    command=("${@:4}")
    [[ ${3:?a host} == head ]] || command=(bash "$(realpath "$0")" on "$dir" "${@:3}")
    pid=$(first_process)
    exec nsenter --target "$pid" --pid --mount --net --uts env --chdir="$PWD" "${command[@]}"
    ;;
stop)
    pid=$(first_process)
    kill -KILL "$pid"
    rm "$dir/pid"
    ;;
*)
    echo "Unknown action $action: use start, run or stop." >&2
    exit 2
    ;;
esac
