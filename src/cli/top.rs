//! `top`: an endpoint's figures, live in the terminal.

use std::io::IsTerminal;
use std::time::Duration;

use llmjob::text::{last_lines, printable};
use llmjob::{Client, Error, History, Inspection, JobStatus, Result, State, Status, Usage};
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Block, BorderType, Paragraph, Row, Sparkline, Table};
use ratatui::{DefaultTerminal, Frame};

use super::arguments::Named;
use super::describe::{self, figure, portion};
use super::{failed, interruptible};

const REFRESH: Duration = Duration::from_secs(1);
const TERMINAL: &str = "cannot use the terminal";
const WIDEST_COLUMN: usize = 40;
const MAX_ROWS: usize = 16;
const CHART_HEIGHT: u16 = 6;

pub(super) async fn top(client: &Client, endpoint: &Named) -> Result<()> {
    let name = endpoint.resolve(client)?;
    client.glance(&name).await?;
    if !std::io::stdout().is_terminal() {
        return Err(Error::usage("top needs a terminal")
            .with_hint("`llmjob status --json` has the same figures"));
    }
    let terminal = ratatui::try_init().map_err(failed(TERMINAL))?;
    let outcome = interruptible(watch(client, &name, terminal)).await;
    ratatui::restore();
    outcome
}

async fn watch(client: &Client, name: &str, mut terminal: DefaultTerminal) -> Result<()> {
    loop {
        let inspection = client.glance(name).await?;
        terminal
            .draw(|frame| draw(frame, &inspection))
            .map_err(failed(TERMINAL))?;
        let answer = tokio::task::spawn_blocking(wants_to_quit)
            .await
            .map_err(std::io::Error::from);
        if answer.flatten().map_err(failed(TERMINAL))? {
            return Ok(());
        }
    }
}

/// Waits for a key until it is time to redraw.
fn wants_to_quit() -> std::io::Result<bool> {
    if !event::poll(REFRESH)? {
        return Ok(false);
    }
    let Event::Key(key) = event::read()? else {
        return Ok(false);
    };
    let is_interrupt = key.code == KeyCode::Char('c') && key.modifiers == KeyModifiers::CONTROL;
    Ok(is_interrupt || matches!(key.code, KeyCode::Char('q') | KeyCode::Esc))
}

fn draw(
    frame: &mut Frame,
    Inspection {
        status,
        history,
        log,
        ..
    }: &Inspection,
) {
    let heading = heading(status);
    let tables = [batches(status), models(status), jobs(status), gpus(status)];
    let heights = [
        Constraint::Length(heading.len() as u16),
        Constraint::Length(CHART_HEIGHT),
        tables[0].height,
        tables[1].height,
        tables[2].height,
        tables[3].height,
        Constraint::Fill(1),
    ];
    let [top, charts, panels @ .., bottom] = Layout::vertical(heights).areas::<7>(frame.area());
    frame.render_widget(Paragraph::new(heading), top);
    draw_charts(frame, history, charts);
    for (panel, area) in tables.into_iter().zip(panels) {
        frame.render_widget(panel.table, area);
    }
    let log = last_lines(
        &printable(log).replace('\t', " "),
        bottom.height.saturating_sub(2).into(),
    );
    frame.render_widget(Paragraph::new(log).block(border("Log")), bottom);
}

fn heading(status: &Status) -> Vec<Line<'static>> {
    let colour = if status.state == State::Ready {
        Color::Green
    } else {
        Color::Yellow
    };
    let title = vec![
        format!(" {} ", status.name).bold(),
        format!("on {}  ", status.target).into(),
        format!("{}  ", status.state).fg(colour).bold(),
        printable(&status.detail).into(),
    ];
    let mut lines = vec![
        Line::from(title),
        format!(" {}  (q quits)", describe::cost(status))
            .dim()
            .into(),
    ];
    for warning in status.warnings.iter().rev().take(3) {
        lines.push(format!(" {}", printable(warning)).yellow().into());
    }
    lines
}

fn border(title: &str) -> Block<'static> {
    Block::bordered()
        .border_type(BorderType::Rounded)
        .border_style(Color::DarkGray)
        .title(format!(" {title} ").bold().fg(Color::Reset))
}

struct Panel {
    table: Table<'static>,
    /// One with no rows needs none.
    height: Constraint,
}

fn panel<const N: usize>(title: &str, header: [&'static str; N], rows: Vec<[String; N]>) -> Panel {
    let rows: Vec<_> = rows
        .into_iter()
        .map(|row| row.map(|cell| printable(&cell)))
        .collect();
    let width = |column: usize| {
        let widest = rows
            .iter()
            .map(|row| row[column].chars().count())
            .fold(header[column].len(), usize::max);
        widest.min(WIDEST_COLUMN) as u16
    };
    let table = Table::new(rows.iter().cloned().map(Row::new), (0..N).map(width))
        .column_spacing(2)
        .header(Row::new(header).dim())
        .block(border(title));
    let height = if rows.is_empty() {
        0
    } else {
        rows.len().min(MAX_ROWS) as u16 + 3
    };
    Panel {
        table,
        height: Constraint::Length(height),
    }
}

fn batches(status: &Status) -> Panel {
    let mut rows = Vec::new();
    for batch in &status.batches {
        rows.push([
            batch.name.clone(),
            batch.done.to_string(),
            batch.failed.to_string(),
            batch.left.to_string(),
            describe::time_to_go(batch),
            batch.tokens_saved.to_string(),
        ]);
    }
    panel(
        "Batches",
        ["OUTPUT", "DONE", "FAILED", "LEFT", "TO GO", "TOKENS SAVED"],
        rows,
    )
}

fn models(status: &Status) -> Panel {
    let mut rows = Vec::new();
    for model in &status.models {
        let counts = &model.counts;
        rows.push([
            model.name.clone(),
            model.replicas.to_string(),
            counts.in_flight.to_string(),
            counts.queued.to_string(),
            counts.requests.to_string(),
            counts.errors.to_string(),
            counts.tokens_in.to_string(),
            counts.tokens_out.to_string(),
            figure(counts.first_token_seconds, 2, " s"),
        ]);
    }
    let header = [
        "MODEL",
        "REPLICAS",
        "IN FLIGHT",
        "QUEUED",
        "REQUESTS",
        "ERRORS",
        "TOKENS IN",
        "TOKENS OUT",
        "FIRST TOKEN",
    ];
    panel("Models", header, rows)
}

fn live_jobs(status: &Status) -> impl Iterator<Item = &JobStatus> {
    status
        .jobs
        .iter()
        .filter(|job| job.state != llmjob::JobStage::Ended)
}

fn jobs(status: &Status) -> Panel {
    let mut rows = Vec::new();
    for job in live_jobs(status) {
        let of_job = job.usage.clone().unwrap_or_default();
        let nodes = Some(job.nodes.join(",")).filter(|nodes| !nodes.is_empty());
        rows.extend(of_job.by_node().iter().map(|usage| {
            [
                job.id.clone().unwrap_or_default(),
                job.state.to_string(),
                usage
                    .node
                    .clone()
                    .or(nodes.clone())
                    .or(job.reason.clone())
                    .unwrap_or_default(),
                figure(usage.cpu, 1, " cores"),
                portion(usage.memory, usage.memory_limit),
                portion(usage.disk, usage.disk_limit),
            ]
        }));
    }
    panel(
        "Jobs",
        ["JOB", "STATE", "NODE", "CPU", "MEMORY", "DISK"],
        rows,
    )
}

fn gpus(status: &Status) -> Panel {
    let mut rows = Vec::new();
    for job in live_jobs(status) {
        let nodes = job.usage.iter().flat_map(Usage::by_node);
        for (node, gpu) in nodes.flat_map(|node| node.gpus.iter().map(move |gpu| (node, gpu))) {
            let id = job.id.clone().unwrap_or_default();
            rows.push([
                node.node
                    .as_ref()
                    .map_or(id.clone(), |node| format!("{id} on {node}")),
                gpu.index.to_string(),
                figure(gpu.node_index.map(f64::from), 0, ""),
                gpu.name.clone(),
                figure(gpu.utilisation, 0, "%"),
                portion(gpu.memory_used, gpu.memory_total),
                figure(gpu.power, 0, " W"),
                figure(gpu.temperature, 0, " °C"),
            ]);
        }
    }
    panel(
        "GPUs",
        [
            "JOB",
            "GPU",
            "ON NODE",
            "NAME",
            "USE",
            "MEMORY",
            "POWER",
            "TEMPERATURE",
        ],
        rows,
    )
}

fn draw_charts(frame: &mut Frame, history: &History, area: Rect) {
    let has_gpus = history
        .series
        .keys()
        .any(|name| name.starts_with("gpu_use/"));
    let work = if has_gpus {
        ("GPU use, summed (%)", "gpu_use/")
    } else {
        ("CPU (cores)", "cpu")
    };
    let charts = [
        ("Tokens out a second", "tokens_out/"),
        ("In flight", "in_flight/"),
        work,
    ];
    let areas: [Rect; 3] = Layout::horizontal([Constraint::Fill(1); 3]).areas(area);
    for ((title, prefix), area) in charts.into_iter().zip(areas) {
        let points = history.times.len();
        let first = points.saturating_sub(area.width.saturating_sub(2).into());
        let values: Vec<_> = (first..points)
            .map(|point| sum_at(history, prefix, point))
            .collect();
        let latest = values.last().copied().flatten().map(f64::from);
        let bars = values
            .iter()
            .map(|value| value.map(|value| (value * 100.0) as u64));
        let border = border(&format!("{title}: {}", figure(latest, 1, "")));
        frame.render_widget(
            Sparkline::default()
                .data(bars)
                .style(Color::Cyan)
                .block(border),
            area,
        );
    }
}

/// Of the series whose names start with `prefix`.
fn sum_at(history: &History, prefix: &str, point: usize) -> Option<f32> {
    let series = history
        .series
        .iter()
        .filter(|(name, _)| name.starts_with(prefix));
    series
        .filter_map(|(_, values)| *values.get(point)?)
        .reduce(|a, b| a + b)
}
