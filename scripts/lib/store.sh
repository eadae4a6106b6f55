# shellcheck shell=bash
# The layout of .tools:
#
#   bin/NAME          a link to the program in use
#   store/NAME.PID    an installation, finished or not
#   store/NAME        a link to the finished one
#
# Only the link counts as installed, and it is made last, so an interrupted or concurrent run does
# no harm. Renaming a finished folder would not do: conda writes the path into what it installs.

TOOLS=$ROOT/.tools
BIN=$TOOLS/bin
STORE=$TOOLS/store
SCRATCH=$STORE/scratch.$$

open_store() {
  { mkdir -p "$BIN" "$STORE" && rm -rf "$SCRATCH" && mkdir "$SCRATCH"; } ||
    die "Set-up cannot write to $TOOLS. Make it yours, or remove it."
}

# Removes whatever this run began and did not finish.
close_store() {
  local folder
  for folder in "$STORE"/*."$$"; do
    [ "$folder" -ef "${folder%.*}" ] || rm -rf "$folder"
  done
}

# install_once NAME COMMAND...: unless NAME is installed, has `COMMAND... FOLDER` create it.
install_once() {
  local link=$STORE/$1 folder=$STORE/$1.$$
  shift
  [ ! -d "$link" ] || return 0
  rm -rf "$folder"
  "$@" "$folder" && ln -sfn "$folder" "$link"
}
