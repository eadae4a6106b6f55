# shellcheck shell=bash
# Narration. All of it goes to stderr, so that functions can return text on stdout.

dots_pid=

say() {
  printf '%s\n' "$@" >&2
}

die() {
  say "$@"
  exit 1
}

# slow_step TITLE COMMAND...: prints dots while COMMAND runs, and its output only if it fails.
slow_step() {
  local title=$1 log=$SCRATCH/step.log started=$SECONDS status=0
  shift
  printf '%s ...' "$title" >&2
  # The dots go to the background rather than COMMAND, which would ignore Ctrl-C there.
  (while sleep 2 >/dev/null 2>&1 && kill -0 $$ 2>/dev/null; do printf . >&2; done) &
  dots_pid=$!
  "$@" </dev/null >"$log" 2>&1 || status=$?
  stop_dots
  if [ "$status" -eq 0 ]; then
    say " done ($((SECONDS - started)) s)"
  else
    say " failed"
    tail -n 12 "$log" | sed 's/^/    /' >&2
  fi
  return "$status"
}

stop_dots() {
  if [ -n "$dots_pid" ]; then
    # KILL, because a subshell that has only just forked would still run our traps.
    { kill -KILL "$dots_pid" && wait "$dots_pid"; } 2>/dev/null || true
    dots_pid=
  fi
}
