//! `chat`: a conversation in the terminal, or one answer for a pipe.

use std::io::{IsTerminal, stdin, stdout};

use llmjob::{Chat, ChatPiece, Client, Error, Result, Terminations, text};
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;
use tokio::signal::unix::SignalKind;

use super::arguments::ChatArgs;
use super::{Printer, interruptible};

const NEW_CHAT: &str = "/new";

pub(super) async fn chat(client: &Client, arguments: &ChatArgs, printer: &Printer) -> Result<()> {
    let name = arguments.endpoint.resolve(client)?;
    let piped = (!stdin().is_terminal())
        .then(|| text::read("standard input", stdin()))
        .transpose()?;
    if piped
        .as_ref()
        .is_some_and(|question| question.trim().is_empty())
    {
        return Err(Error::usage("standard input is empty")
            .with_hint("pipe a question in, or run this in a terminal"));
    }
    interruptible(client.wait(&name, None)).await?;
    let mut chat = client.chat(&name, arguments.model.as_deref())?;
    if let Some(text) = &arguments.system {
        chat = chat.system(text);
    }
    match piped {
        Some(question) => interruptible(ask(&mut chat, question.trim_end(), printer)).await,
        None => converse(chat, printer).await,
    }
}

async fn converse(mut chat: Chat, printer: &Printer) -> Result<()> {
    printer.note(
        "chat",
        format!(
            "with {}; {NEW_CHAT} starts afresh, and Ctrl-D ends it",
            chat.model()
        ),
    );
    let mut signals = Terminations::listen()?;
    let mut editor = DefaultEditor::new().map_err(unreadable)?;
    loop {
        let reading = tokio::task::spawn_blocking(move || (editor.readline("> "), editor));
        let line;
        (line, editor) = tokio::select! {
            read = reading => read.map_err(unreadable)?,
            _ = signals.next() => return Ok(()),
        };
        let line = match line {
            Ok(line) => line,
            Err(ReadlineError::Interrupted) => continue,
            Err(ReadlineError::Eof) => return Ok(()),
            Err(error) => return Err(unreadable(error)),
        };
        editor.add_history_entry(&line).map_err(unreadable)?;
        match line.trim() {
            "" => {}
            NEW_CHAT => chat.clear(),
            _ => tokio::select! {
                asked = ask(&mut chat, &line, printer) => asked.unwrap_or_else(|error| printer.error(&error)),
                signal = signals.next() => {
                    printer.data("");
                    if signal != SignalKind::interrupt() {
                        return Ok(());
                    }
                }
            },
        }
    }
}

/// Thoughts go to stderr, and only if a person reads the answer.
async fn ask(chat: &mut Chat, question: &str, printer: &Printer) -> Result<()> {
    let is_read_by_person = stdout().is_terminal();
    let mut is_line_open = false;
    let mut is_thinking = false;
    let show = |piece: ChatPiece<'_>| match piece {
        ChatPiece::Reasoning(thought) if is_read_by_person => {
            (is_thinking, is_line_open) = (true, true);
            printer.aside(thought);
        }
        ChatPiece::Text(said) => {
            if std::mem::take(&mut is_thinking) {
                printer.aside("\n");
            }
            is_line_open = !said.ends_with('\n');
            printer.piece(said);
        }
        _ => {}
    };
    let asked = chat.ask(question, show).await;
    if is_line_open {
        printer.data("");
    }
    asked
}

fn unreadable(error: impl std::fmt::Display) -> Error {
    Error::new("cannot read from the terminal")
        .because(error)
        .with_hint("pipe the question in instead")
}
