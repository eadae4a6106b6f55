//! registration-agent on a clock that a test can put forward or back.

use std::process::ExitCode;

fn main() -> ExitCode {
    registration_agent::main(e2e::shifted_clock())
}
