//! Lists the instructions in PTX files that the simulator cannot run, and fails if there are any.

use std::process::ExitCode;

fn main() -> ExitCode {
    let mut status = ExitCode::SUCCESS;
    for path in std::env::args().skip(1) {
        let problems = match std::fs::read_to_string(&path) {
            Ok(ptx) => ptxsim::unsupported_instructions(&ptx),
            Err(error) => vec![error.to_string()],
        };
        for problem in problems {
            println!("{path}: {problem}");
            status = ExitCode::FAILURE;
        }
    }
    status
}
