//! The `llmjob` command.

// Compiled here, outside the library, the command line can use nothing but the public API.
mod cli;

fn main() -> std::process::ExitCode {
    llmjob::init();
    cli::main()
}
