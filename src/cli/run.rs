//! `run` and `launch`: an endpoint for as long as one program needs it.

use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};

use llmjob::{Client, CodingAgent, Endpoint, Program, Result, Spec, Status, Terminations};
use tokio::signal::unix::SignalKind;

use super::arguments::{KeepEnv, LaunchArgs, RunArgs};
use super::attended::Attended;
use super::{Printer, describe, interruptible, only_running};

/// An agent's own instructions and tools take up to half of this.
const TIGHT_CONTEXT: u32 = 32 << 10;

pub(super) async fn run(
    client: &Client,
    arguments: RunArgs,
    printer: &Printer,
) -> Result<ExitCode> {
    let RunArgs {
        models,
        each,
        words,
        keep,
        flags,
    } = arguments;
    let program = keep.apply_to(Program::find(words)?, printer);
    let signals = Terminations::listen()?;
    let spec = flags.spec(models).private();
    let endpoint = client
        .start(&if each { spec.taking_turns() } else { spec })
        .await?;
    let mut attended = Attended::new(&endpoint, signals, printer);
    let ran = if each {
        attended
            .during(run_for_each_model(&endpoint, &program, printer))
            .await
    } else {
        attended.during(endpoint.run(&program)).await.map(exit_code)
    };
    release(&endpoint, attended, ran, printer).await
}

/// A failure costs only that model's run. The exit status is that of the first.
async fn run_for_each_model(
    endpoint: &Endpoint,
    program: &Program,
    printer: &Printer,
) -> Result<ExitCode> {
    let mut first_failure = None;
    for model in endpoint.status().models {
        if !endpoint.serve_next(&model.name).await? {
            printer.note("skipped", format!("{} cannot be served", model.name));
            first_failure.get_or_insert(ExitCode::FAILURE);
            continue;
        }
        let status = endpoint.run(program).await?;
        if !status.success() {
            printer.note(
                "failed",
                format!("the command for {}, with {status}", model.name),
            );
            first_failure.get_or_insert(exit_code(status));
        }
    }
    Ok(first_failure.unwrap_or(ExitCode::SUCCESS))
}

pub(super) async fn launch(
    client: &Client,
    arguments: LaunchArgs,
    printer: &Printer,
) -> Result<ExitCode> {
    let LaunchArgs {
        agent,
        models,
        mut endpoint,
        model,
        words,
        keep,
        flags,
    } = arguments;
    let agent: CodingAgent = agent.parse()?;
    let mut program = keep.apply_to(Program::of_agent(agent, words)?, printer);
    if let Some(model) = model {
        program = program.model(model);
    }
    if endpoint.is_none() && models.is_empty() && flags.is_empty() {
        endpoint = only_running(client, printer).await?;
    }
    match endpoint {
        Some(name) => {
            flags.refuse_any()?;
            launch_on_running(client, &name, &program, printer).await
        }
        None => {
            launch_on_own(
                client,
                &flags.spec(models).private().for_agent(agent),
                &program,
                printer,
            )
            .await
        }
    }
}

async fn launch_on_own(
    client: &Client,
    spec: &Spec,
    program: &Program,
    printer: &Printer,
) -> Result<ExitCode> {
    let signals = Terminations::listen()?;
    let endpoint = client.start(spec).await?;
    let mut settings = client.inspect(&endpoint.status().name).await?.settings;
    settings.retain(|setting| ["for", "idle"].contains(&setting.key.name));
    if !settings.is_empty() {
        printer.note(
            "note",
            format!(
                "serving with {}, or until the agent exits",
                describe::settings(&settings)
            ),
        );
    }

    let mut attended = Attended::new(&endpoint, signals, printer);
    let ran = async {
        attended.ready().await?;
        note_tight_context(&endpoint.status(), printer);
        attended.behind(endpoint.run(program)).await.map(exit_code)
    };
    let ran = ran.await;
    release(&endpoint, attended, ran, printer).await
}

async fn launch_on_running(
    client: &Client,
    name: &str,
    program: &Program,
    printer: &Printer,
) -> Result<ExitCode> {
    note_tight_context(&interruptible(client.wait(name, None)).await?, printer);
    let mut signals = Terminations::listen()?;
    // Ctrl-C is the agent's to act on.
    let told_to_stop = async { while signals.next().await == SignalKind::interrupt() {} };
    printer.finish();
    client.run(name, program, told_to_stop).await.map(exit_code)
}

fn note_tight_context(status: &Status, printer: &Printer) {
    let longest = status.models.iter().filter_map(|model| model.context).max();
    if let Some(context) = longest.filter(|context| *context < TIGHT_CONTEXT) {
        let remedy = "serve a model that has more, with a larger --context or more --gpus";
        printer.note(
            "note",
            format!("a context of {context} tokens is little for an agent: {remedy}"),
        );
    }
}

async fn release(
    endpoint: &Endpoint,
    attended: Attended<'_>,
    ran: Result<ExitCode>,
    printer: &Printer,
) -> Result<ExitCode> {
    endpoint.stop();
    let ending = attended.finish().await;
    let status = ran?;
    // The program has had its answers, so its status stands even if the end was untidy.
    if let Err(error) = ending {
        printer.error(&error);
    }
    Ok(status)
}

/// As a shell would give it.
fn exit_code(status: ExitStatus) -> ExitCode {
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    ExitCode::from(code.unwrap_or(1) as u8)
}

impl KeepEnv {
    fn apply_to(&self, program: Program, printer: &Printer) -> Program {
        self.note_half_kept(printer);
        self.keep_env.iter().fold(program, Program::keep_env)
    }
}
