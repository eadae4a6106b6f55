//! The cert-controller program.

use std::process::ExitCode;

fn main() -> ExitCode {
    cert_controller::main(common::Clock::system())
}
