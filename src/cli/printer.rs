//! The one printer: data to stdout, everything else to stderr. A closed terminal or pipe is never a reason to stop.

use std::fmt::Display;
use std::io::{BufRead, BufReader, IsTerminal, Write};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use console::{Color, Style};
use indicatif::{ProgressBar, ProgressStyle};
use rustix::termios::{self, LocalModes, OptionalActions, Termios};
use serde::Serialize;

use crate::error::Error;
use crate::host::Prompter;
use crate::os::lock;
use crate::spec::units::Size;
use crate::supervisor::status::{Change, Event, State};
use crate::text::{printable, wording};

const LABEL_WIDTH: usize = 10;
/// For an error that nobody foresaw. The tests fail on any that gets it.
const LAST_RESORT: &str = "this was not foreseen: run the command again with -v, which shows each step";

#[derive(Clone)]
pub(super) struct Printer(Arc<Mutex<Screen>>);

#[derive(Default)]
struct Screen {
    /// The line that is being redrawn, on a terminal.
    live: Option<ProgressBar>,
    /// What the last line was about, so that its ticking figures do not each get a line.
    subject: String,
    /// The terminal's settings, while a secret is being typed.
    before_prompt: Option<(std::fs::File, Termios)>,
}

impl Screen {
    fn settle(&mut self) {
        if let Some(bar) = self.live.take() {
            bar.finish_and_clear();
        }
        if let Some((terminal, settings)) = self.before_prompt.take() {
            termios::tcsetattr(terminal, OptionalActions::Now, &settings).ok();
        }
    }

    fn line(&mut self, label: &str, colour: Color, text: &str) {
        self.settle();
        let label = Style::new().for_stderr().fg(colour).bold().apply_to(format!("{label:LABEL_WIDTH$}"));
        writeln!(std::io::stderr(), "{label} {}", printable(text).replace('\n', &format!("\n{:LABEL_WIDTH$} ", "")))
            .ok();
    }

    fn animate(&mut self, template: &str, length: u64) -> &ProgressBar {
        let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = ProgressBar::new(length).with_style(style.progress_chars("=> "));
        bar.enable_steady_tick(Duration::from_millis(500));
        self.live.insert(bar)
    }
}

impl Printer {
    pub fn new() -> Self {
        Self(Arc::default())
    }

    pub fn data(&self, text: impl Display) {
        lock(&self.0).settle();
        writeln!(std::io::stdout(), "{text}").ok();
    }

    pub fn json(&self, value: &impl Serialize) {
        self.data(serde_json::to_string_pretty(value).unwrap_or_default());
    }

    /// Rows in aligned columns.
    pub fn table<const N: usize>(&self, header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
        let rows: Vec<_> =
            [header.map(String::from)].into_iter().chain(rows).map(|row| row.map(|cell| printable(&cell))).collect();
        let widths: [usize; N] =
            std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
        for row in rows {
            self.data(
                row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect::<String>().trim_end(),
            );
        }
    }

    pub fn note(&self, label: &str, text: impl Display) {
        lock(&self.0).line(label, Color::Cyan, &text.to_string());
    }

    /// Lines of a log. They go above the line that is being redrawn, and leave a prompt as it is.
    pub fn log(&self, lines: &str) {
        let write = || writeln!(std::io::stderr(), "{}", printable(lines)).ok();
        match &lock(&self.0).live {
            Some(bar) => bar.suspend(write),
            None => write(),
        };
    }

    pub fn event(&self, event: &Event) {
        let mut screen = lock(&self.0);
        match event {
            Event::Note(text) => screen.line("note", Color::Cyan, text),
            Event::Warning(text) => screen.line("warning", Color::Yellow, text),
            Event::Transfer { what, done, total } => {
                if std::mem::replace(&mut screen.subject, what.clone()) != *what && *total >= 1 << 20 {
                    let (verb, file) = what.split_once(' ').unwrap_or(("moving", what));
                    screen.line(
                        verb.trim_end_matches("ing"),
                        Color::Cyan,
                        &format!("{file}, {}", Size(*total).rounded()),
                    );
                    screen.animate("           [{bar:30}] {bytes} at {bytes_per_sec}, {eta} left", *total);
                }
                screen.live.iter().for_each(|bar| bar.set_position(*done));
            }
            Event::Changed(Change { state, detail, .. }) => {
                let subject =
                    format!("{state} {}", if *state == State::Ready { detail.clone() } else { wording(detail) });
                if std::mem::replace(&mut screen.subject, subject.clone()) == subject {
                    screen.live.iter().for_each(|bar| bar.set_message(printable(detail)));
                    return;
                }
                screen.line(
                    &state.to_string(),
                    if *state == State::Ready { Color::Green } else { Color::Blue },
                    detail,
                );
                if matches!(state, State::Queued | State::Loading | State::Reconnecting | State::Draining) {
                    screen.animate("           {spinner} {elapsed} {wide_msg}", 0);
                }
            }
        }
    }

    /// A line that counts something up, redrawn on a terminal.
    pub fn progress(&self, done: u64, total: u64, message: String) {
        let mut screen = lock(&self.0);
        if screen.live.as_ref().is_none_or(|bar| bar.length() != Some(total)) {
            screen.settle();
            screen.animate("           [{bar:30}] {wide_msg}", total);
        }
        screen.live.iter().for_each(|bar| (bar.set_position(done), bar.set_message(message.clone())).1);
    }

    pub fn error(&self, error: &Error) {
        let mut screen = lock(&self.0);
        screen.settle();
        let part = |label: &str, colour, text: &str| {
            let label = Style::new().for_stderr().fg(colour).bold().apply_to(label);
            writeln!(std::io::stderr(), "{label} {}", printable(text).replace('\n', "\n    ")).ok();
        };
        part("error:", Color::Red, &error.to_string());
        error.causes().for_each(|cause| part("  caused by:", Color::Red, &cause.to_string()));
        part("hint:", Color::Cyan, error.hint().unwrap_or(LAST_RESORT));
    }

    /// Asks on the terminal itself, whatever stdin and stderr are. `None` if there is no terminal.
    pub fn ask(&self, question: &str) -> Option<String> {
        let mut terminal =
            std::fs::File::options().read(true).write(true).open("/dev/tty").ok().filter(IsTerminal::is_terminal)?;
        let asked = question.lines().next_back().unwrap_or_default();
        let secret = !asked.contains("(yes/no") && !asked.contains("Please type 'yes'");
        {
            let mut screen = lock(&self.0);
            screen.settle();
            let settings = termios::tcgetattr(&terminal).ok()?;
            let mut hidden = settings.clone();
            hidden.local_modes.set(LocalModes::ECHO, !secret);
            hidden.local_modes.insert(LocalModes::ECHONL);
            termios::tcsetattr(&terminal, OptionalActions::Now, &hidden).ok()?;
            screen.before_prompt = Some((terminal.try_clone().ok()?, settings));
        }
        write!(terminal, "{}", printable(question)).ok()?;
        let answer = BufReader::new(&terminal).lines().next();
        lock(&self.0).settle();
        answer?.ok()
    }

    pub fn prompter(&self) -> Prompter {
        let (asking, showing) = (self.clone(), self.clone());
        Prompter {
            answer: Some(Arc::new(move |question| asking.ask(question))),
            show: Some(Arc::new(move |words| showing.note("ssh", words))),
        }
    }

    /// Leaves the terminal as it was found.
    pub fn finish(&self) {
        lock(&self.0).settle();
    }
}
