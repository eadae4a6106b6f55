//! The registration-approver program.

use std::process::ExitCode;

fn main() -> ExitCode {
    registration_approver::main(common::Clock::system())
}
