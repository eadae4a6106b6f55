# shellcheck shell=bash
# SoftHSM and moto.

test_softhsm_is_taken_from_the_system_with_its_module() {
  script "$BOX/usr/bin/softhsm2-util" 'echo 2.6.1 from the system'
  setting "PATH=$BOX/usr/bin:$BOX/path:$WORK/utilities"
  fails scripts/setup softhsm
  says "could not find or fetch SoftHSM"
  script "$BOX/usr/lib64/pkcs11/libsofthsm2.so" ''
  succeeds scripts/setup softhsm
  says_nothing
  comes_from "the system" softhsm2-util
  [ .tools/libsofthsm2.so -ef "$BOX/usr/lib64/pkcs11/libsofthsm2.so" ] || fail "should have linked the module"
}

test_moto_is_installed_once_from_its_pins() {
  fails scripts/setup moto
  says "Python 3.11 or later"
  spy python3 "[ \$2 != venv ] || { mkdir -p \"\$3/bin\" && cp \"\$0\" \"\$3/bin/python\"; }
[ \$2 != pip ] || [ ! -e \"\$BOX/offline\" ]"
  : >"$BOX/offline"
  fails scripts/setup moto
  store_is_empty
  rm "$BOX/offline"
  succeeds scripts/setup moto
  called "--no-deps --requirement $REPO/scripts/moto.txt"
  [ -x .tools/moto/bin/python ] || fail "should have linked the environment"
  succeeds scripts/setup moto
  says_nothing
}
