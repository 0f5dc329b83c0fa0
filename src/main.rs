//! The `llmjob` command.

#![cfg_attr(
    not(test),
    warn(
        clippy::unwrap_used,
        clippy::expect_used,
        clippy::panic,
        clippy::print_stdout,
        clippy::print_stderr
    )
)]

// Compiled here, outside the library, the command line can use nothing but the public API.
mod cli;

fn main() -> std::process::ExitCode {
    llmjob::init();
    cli::main()
}
