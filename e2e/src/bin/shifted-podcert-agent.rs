//! kubelet-podcert-agent on a clock that a test can put forward.

use std::process::ExitCode;

fn main() -> ExitCode {
    kubelet_podcert_agent::main(e2e::shifted_clock())
}
