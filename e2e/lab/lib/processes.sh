# shellcheck shell=bash
# Starting, remembering and waiting for processes.

die() { echo "cluster: $*" >&2; exit 1; }
mount() { command mount --no-mtab "$@"; }
umount() { command umount --no-mtab "$@"; }
need() { local p; for p; do command -v "$p" >/dev/null || die "$p is not on PATH"; done; }

# wait_for WHAT CMD...: retry CMD until it succeeds, a daemon dies or time is up.
wait_for() {
    local what=$1 end=$((SECONDS + ${CLUSTER_TIMEOUT:-180}))
    shift
    until "$@" >/dev/null 2>&1; do
        [[ ! -s $DIR/state/exited ]] || die "$(head -1 "$DIR/state/exited") exited; see $DIR/logs"
        ((SECONDS < end)) || die "timed out waiting for $what; see $DIR/logs"
        sleep 0.2
    done
}

# daemon NAME CMD...: run CMD in the background, logging to logs/NAME.log.
daemon() {
    local name=$1
    shift
    { "$@" >>"$DIR/logs/$name.log" 2>&1 || true; echo "$name" >>"$DIR/state/exited"; } &
}

# A process is remembered as "PID START_TIME", so a reused PID is never mistaken for it.
started_at() { sed 's/.*) //' "/proc/$1/stat" 2>/dev/null | awk '$1 != "Z" { print $20 }'; }
remember() { echo "$1 $(started_at "$1")" >"$2"; }
recall() {
    local pid at
    [[ -s $1 ]] && read -r pid at <"$1" && [[ -n $at && $(started_at "$pid") == "$at" ]] && echo "$pid"
}

# become_init FILE: the first step of a new PID 1. Until /proc is replaced it shows the outer PID.
become_init() {
    local pid _
    read -r pid _ </proc/self/stat
    remember "$pid" "$DIR/state/$1"
    mount -t proc proc /proc
}
idle() { while :; do sleep infinity & wait $! || true; done; }

# restartable NAME CMD...: run CMD until it ends by itself. Each line in state/NAME.restart kills and restarts it.
restartable() {
    local requests=$DIR/state/$1.restart pid reader
    shift
    mkfifo "$requests"
    while :; do
        "$@" &
        pid=$!
        read -r _ <"$requests" &
        reader=$!
        wait -n "$pid" "$reader" || true
        kill -KILL "$pid" || return 0
        wait "$pid" || true
    done
}
