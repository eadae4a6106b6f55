//! The kubelet-podcert-agent program.

use std::process::ExitCode;

fn main() -> ExitCode {
    kubelet_podcert_agent::main(common::Clock::system())
}
