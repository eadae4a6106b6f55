//! cert-controller on a clock that a test can put forward.

use std::process::ExitCode;

fn main() -> ExitCode {
    cert_controller::main(e2e::shifted_clock())
}
