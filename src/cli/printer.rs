//! The one printer: data to stdout, everything else to stderr. A closed terminal or pipe is never a reason to stop.

use std::collections::VecDeque;
use std::fmt::Display;
use std::io::{BufRead, BufReader, IsTerminal, Write};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use console::{Color, Style};
use indicatif::{ProgressBar, ProgressStyle};
use llmjob::text::{printable, wording};
use llmjob::units::Size;
use llmjob::{Change, Client, Error, Event, State};
use rustix::termios::{self, LocalModes, OptionalActions, Termios};
use serde::Serialize;

use super::driven::{self, PythonMessage};

const LABEL_WIDTH: usize = 10;
const SMALLEST_SHOWN_TRANSFER: u64 = 1 << 20;
/// Whoever has waited this long for an endpoint has turned to something else.
const LONG_WAIT: Duration = Duration::from_secs(60);
const BELL: &str = "\x07";
const MAX_HELD_LINES: usize = 50;
/// For an error that nobody foresaw. The tests fail on any that gets it.
const LAST_RESORT: &str =
    "this was not foreseen: run the command again with -v, which shows each step";

#[derive(Clone)]
pub(super) struct Printer {
    screen: Arc<Mutex<Screen>>,
}

#[derive(Default)]
struct Screen {
    /// Whether a program reads stderr, and not a person.
    is_driven: bool,
    /// The line that is being redrawn, on a terminal.
    live: Option<ProgressBar>,
    /// What the last line was about, so that its ticking figures do not each get a line.
    subject: String,
    /// The terminal's settings, while a secret is being typed.
    before_prompt: Option<(std::fs::File, Termios)>,
    /// Until the endpoint is first ready.
    waiting_since: Option<Instant>,
    /// The latest lines, while another program has the terminal.
    held: Option<VecDeque<String>>,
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

    fn write(&mut self, line: String) {
        let write = || writeln!(std::io::stderr(), "{line}").ok();
        match (&mut self.held, &self.live) {
            (Some(held), _) => {
                held.push_back(line);
                if held.len() > MAX_HELD_LINES {
                    held.pop_front();
                }
            }
            (None, Some(bar)) => drop(bar.suspend(write)),
            (None, None) => drop(write()),
        }
    }

    fn line(&mut self, label: &str, colour: Color, text: &str) {
        if self.is_driven {
            return PythonMessage::Line {
                label,
                text: &printable(text),
            }
            .send();
        }
        self.settle();
        let label = Style::new()
            .for_stderr()
            .fg(colour)
            .bold()
            .apply_to(format!("{label:LABEL_WIDTH$}"));
        let text = printable(text).replace('\n', &format!("\n{:LABEL_WIDTH$} ", ""));
        self.write(format!("{label} {text}"));
    }

    /// Returns whether this is another subject than the last line's.
    fn turn_to(&mut self, subject: String) -> bool {
        let is_new = self.subject != subject;
        self.subject = subject;
        is_new
    }

    fn transfer(&mut self, what: &str, done: u64, total: u64) {
        if self.turn_to(what.into()) && total >= SMALLEST_SHOWN_TRANSFER {
            let (verb, file) = what.split_once(' ').unwrap_or(("moving", what));
            self.line(
                verb.trim_end_matches("ing"),
                Color::Cyan,
                &format!("{file}, {}", Size(total).rounded()),
            );
            self.animate(
                "           [{bar:30}] {bytes} at {bytes_per_sec}, {eta} left",
                total,
            );
        }
        if self.is_driven && total >= SMALLEST_SHOWN_TRANSFER {
            let text = &format!("{} of {}", Size(done).rounded(), Size(total).rounded());
            PythonMessage::Progress { text }.send();
        }
        if let Some(bar) = &self.live {
            bar.set_position(done);
        }
    }

    fn change(&mut self, Change { state, detail, .. }: &Change) {
        let is_ready = *state == State::Ready;
        let waiting_since = self.waiting_since.take_if(|_| is_ready);
        if waiting_since.is_some_and(|since| since.elapsed() >= LONG_WAIT)
            && self.held.is_none()
            && std::io::stderr().is_terminal()
        {
            write!(std::io::stderr(), "{BELL}").ok();
        }
        let subject = if is_ready {
            detail.clone()
        } else {
            wording(detail)
        };
        if !self.turn_to(format!("{state} {subject}")) {
            if let Some(bar) = &self.live {
                bar.set_message(printable(detail));
            }
            return;
        }
        self.line(
            &state.to_string(),
            if is_ready { Color::Green } else { Color::Blue },
            detail,
        );
        if matches!(
            state,
            State::Queued | State::Loading | State::Reconnecting | State::Draining
        ) {
            self.animate("           {spinner} {elapsed} {wide_msg}", 0);
        }
    }

    fn animate(&mut self, template: &str, length: u64) {
        if self.held.is_some() {
            return;
        }
        let style =
            ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = ProgressBar::new(length).with_style(style.progress_chars("=> "));
        bar.enable_steady_tick(Duration::from_millis(500));
        self.live = Some(bar);
    }
}

impl Printer {
    pub fn new(is_driven: bool) -> Self {
        let screen = Screen {
            is_driven,
            waiting_since: Some(Instant::now()),
            ..Screen::default()
        };
        Self {
            screen: Arc::new(screen.into()),
        }
    }

    fn screen(&self) -> MutexGuard<'_, Screen> {
        self.screen.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn data(&self, text: impl Display) {
        self.screen().settle();
        writeln!(std::io::stdout(), "{text}").ok();
    }

    /// Some more of a model's text. On a terminal, it cannot move the cursor.
    pub fn piece(&self, text: &str) {
        let mut output = std::io::stdout();
        let shown = if output.is_terminal() {
            &printable(text)
        } else {
            text
        };
        output
            .write_all(shown.as_bytes())
            .and_then(|()| output.flush())
            .ok();
    }

    /// The same for text that is no data.
    pub fn aside(&self, text: &str) {
        write!(
            std::io::stderr(),
            "{}",
            Style::new().for_stderr().dim().apply_to(printable(text))
        )
        .ok();
    }

    /// Leaves the terminal to another program. Until [`release`](Self::release), nothing is printed or asked there.
    pub fn hold(&self) {
        let mut screen = self.screen();
        screen.settle();
        screen.held = std::io::stderr().is_terminal().then(VecDeque::new);
    }

    /// Prints what was held back.
    pub fn release(&self) {
        let mut screen = self.screen();
        for line in screen.held.take().unwrap_or_default() {
            screen.write(line);
        }
    }

    pub fn json(&self, value: &impl Serialize) {
        self.data(serde_json::to_string_pretty(value).unwrap_or_default());
    }

    /// Rows in aligned columns.
    pub fn table<const N: usize>(
        &self,
        header: [&str; N],
        rows: impl IntoIterator<Item = [String; N]>,
    ) {
        let rows: Vec<_> = [header.map(String::from)]
            .into_iter()
            .chain(rows)
            .map(|row| row.map(|cell| printable(&cell)))
            .collect();
        let widths: [usize; N] = std::array::from_fn(|column| {
            rows.iter()
                .map(|row| row[column].chars().count())
                .max()
                .unwrap_or(0)
        });
        for row in rows {
            self.data(
                row.iter()
                    .zip(widths)
                    .map(|(cell, width)| format!("{cell:width$}  "))
                    .collect::<String>()
                    .trim_end(),
            );
        }
    }

    pub fn note(&self, label: &str, text: impl Display) {
        self.screen().line(label, Color::Cyan, &text.to_string());
    }

    /// Lines of a log. They go above the line that is being redrawn, and leave a prompt as it is.
    pub fn log(&self, lines: &str) {
        self.screen().write(printable(lines));
    }

    pub fn event(&self, event: &Event) {
        let mut screen = self.screen();
        match event {
            Event::Note(text) => screen.line("note", Color::Cyan, text),
            Event::Warning(text) => screen.line("warning", Color::Yellow, text),
            Event::Transfer {
                what, done, total, ..
            } => screen.transfer(what, *done, *total),
            Event::Changed(change) => screen.change(change),
            #[allow(
                unreachable_patterns,
                reason = "outside the library, there may be more kinds of event"
            )]
            _ => {}
        }
    }

    /// A line that counts something up, redrawn on a terminal.
    pub fn progress(&self, done: u64, total: u64, message: String) {
        let mut screen = self.screen();
        if screen.is_driven {
            return PythonMessage::Progress { text: &message }.send();
        }
        if screen
            .live
            .as_ref()
            .is_none_or(|bar| bar.length() != Some(total))
        {
            screen.settle();
            screen.animate("           [{bar:30}] {wide_msg}", total);
        }
        if let Some(bar) = &screen.live {
            bar.set_position(done);
            bar.set_message(message);
        }
    }

    pub fn error(&self, error: &Error) {
        let mut screen = self.screen();
        if screen.is_driven {
            let hint = error.hint().unwrap_or(LAST_RESORT);
            return PythonMessage::Error {
                text: printable(&format!("{error:#}")),
                hint,
                is_usage: error.is_usage(),
            }
            .send();
        }
        screen.settle();
        let part = |label: &str, colour, text: &str| {
            let label = Style::new().for_stderr().fg(colour).bold().apply_to(label);
            writeln!(
                std::io::stderr(),
                "{label} {}",
                printable(text).replace('\n', "\n    ")
            )
            .ok();
        };
        part("error:", Color::Red, &error.to_string());
        for cause in error.causes() {
            part("  caused by:", Color::Red, &cause.to_string());
        }
        part("hint:", Color::Cyan, error.hint().unwrap_or(LAST_RESORT));
    }

    /// Asks on the terminal itself, whatever stdin and stderr are. `None` if there is no terminal.
    fn ask(&self, question: &str) -> Option<String> {
        let asked = question.lines().next_back().unwrap_or_default();
        let secret = !asked.contains("(yes/no") && !asked.contains("Please type 'yes'");
        if self.screen().is_driven {
            return driven::ask(&printable(question), secret);
        }
        // The other program would get some of the keys, and a password would become a prompt.
        if self.screen().held.is_some() {
            self.note(
                "ssh",
                format!("this was not asked while the agent had the terminal: {asked}"),
            );
            return None;
        }
        let mut terminal = std::fs::File::options()
            .read(true)
            .write(true)
            .open("/dev/tty")
            .ok()
            .filter(IsTerminal::is_terminal)?;
        {
            let mut screen = self.screen();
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
        self.screen().settle();
        answer?.ok()
    }

    /// Has a client's events and ssh's questions come to this terminal.
    pub fn attend_to(&self, client: Client) -> Client {
        let for_events = self.clone();
        let for_prompts = self.clone();
        let for_notices = self.clone();
        client
            .on_event(move |event| for_events.event(&event))
            .on_prompt(move |question| for_prompts.ask(question))
            .on_notice(move |words| for_notices.note("ssh", words))
    }

    /// Leaves the terminal as it was found.
    pub fn finish(&self) {
        self.screen().settle();
    }
}
