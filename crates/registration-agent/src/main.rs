//! The registration-agent program.

use std::process::ExitCode;

fn main() -> ExitCode {
    registration_agent::main(common::Clock::system())
}
