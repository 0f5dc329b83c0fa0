//! `bench`: on an endpoint of its own, which is released after the last step, or on one that is running.

use llmjob::text::counted;
use llmjob::{Bench, BenchReport, BenchStep, Client, Error, Result, Spec, Terminations};

use super::attended::Attended;
use super::describe::or_dash;
use super::{Printer, arguments, interruptible};

pub(super) async fn bench(
    client: &Client,
    arguments: arguments::BenchArgs,
    printer: &Printer,
) -> Result<()> {
    let mut bench = Bench::new();
    if let Some(time) = arguments.step_time {
        bench = bench.step_time(time.0);
    }
    if let Some(clients) = arguments.clients {
        bench = bench.most_clients(clients);
    }
    let progress = |model: &str, step: &BenchStep| {
        printer.note(
            "bench",
            format!(
                "{model}, {}: {:.1} tokens a second",
                counted(step.clients, "client"),
                step.tokens_per_second
            ),
        );
    };

    let reports = if arguments.models.is_empty() {
        if !arguments.flags.is_empty() {
            let error = Error::usage("a running endpoint keeps its own options");
            return Err(error.with_hint("leave them out, or name a MODEL to serve with them"));
        }
        let name = arguments.endpoint;
        let name = arguments::Named { name }.resolve_flag(client)?;
        interruptible(client.bench(&name, &bench, progress)).await?
    } else {
        on_own_endpoint(
            client,
            &arguments.flags.spec(arguments.models).private(),
            &bench,
            printer,
            progress,
        )
        .await?
    };
    if arguments.json {
        printer.json(&reports);
    } else {
        print_table(&reports, printer);
    }
    Ok(())
}

async fn on_own_endpoint(
    client: &Client,
    spec: &Spec,
    bench: &Bench,
    printer: &Printer,
    progress: impl Fn(&str, &BenchStep),
) -> Result<Vec<BenchReport>> {
    let signals = Terminations::listen()?;
    let endpoint = client.start(spec).await?;
    let mut attended = Attended::new(&endpoint, signals, printer);
    let reports = attended.during(endpoint.bench(bench, progress)).await;
    endpoint.stop();
    attended.finish().await?;
    reports
}

fn print_table(reports: &[BenchReport], printer: &Printer) {
    let seconds = |seconds: Option<f64>| or_dash(seconds.map(|seconds| format!("{seconds:.3} s")));
    let mut rows = Vec::new();
    for report in reports {
        for step in &report.steps {
            rows.push([
                report.model.clone(),
                step.clients.to_string(),
                format!("{:.1}", step.tokens_per_second),
                seconds(step.first_token_seconds),
                seconds(step.first_token_seconds_p95),
                or_dash(
                    step.gpu_hours_per_million_tokens
                        .map(|hours| format!("{hours:.3}")),
                ),
                step.errors.to_string(),
            ]);
        }
    }
    printer.table(
        [
            "MODEL",
            "CLIENTS",
            "TOKENS/S",
            "FIRST TOKEN",
            "95TH PERCENTILE",
            "GPU-HOURS/M TOKENS",
            "ERRORS",
        ],
        rows,
    );
}
