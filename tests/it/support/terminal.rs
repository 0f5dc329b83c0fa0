//! A real terminal, with llmjob as its foreground process.

use std::fs::File;
use std::io::{Read, Write};
use std::process::Child;

use rustix::pty::{self, OpenptFlags};

use super::{LLMJOB, World, wait_for, wait_until};

pub struct Terminal {
    child: Child,
    master: Option<File>,
    seen: Vec<u8>,
}

impl World {
    pub fn on_terminal(&self, line: &str) -> Terminal {
        let master =
            pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
        pty::unlockpt(&master).unwrap();
        let size = rustix::termios::Winsize {
            ws_row: 40,
            ws_col: 140,
            ws_xpixel: 0,
            ws_ypixel: 0,
        };
        rustix::termios::tcsetwinsize(&master, size).unwrap();
        rustix::fs::fcntl_setfl(&master, rustix::fs::OFlags::NONBLOCK).unwrap();
        let slave = pty::ioctl_tiocgptpeer(
            &master,
            OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC,
        )
        .unwrap();
        let mut command = self.command("setsid");
        command
            .args(["--ctty", LLMJOB])
            .args(shlex::split(line).unwrap())
            .env("TERM", "xterm");
        let child = command
            .stdin(slave.try_clone().unwrap())
            .stdout(slave.try_clone().unwrap())
            .stderr(slave)
            .spawn()
            .unwrap();
        Terminal {
            child,
            master: Some(master.into()),
            seen: Vec::new(),
        }
    }
}

impl Terminal {
    /// All that has been printed so far.
    pub fn screen(&mut self) -> String {
        self.master
            .as_mut()
            .map(|master| master.read_to_end(&mut self.seen));
        String::from_utf8_lossy(&self.seen).into()
    }

    #[track_caller]
    pub fn expect(&mut self, text: &str) {
        wait_until(text, || {
            let exited = self.child.try_wait().unwrap().is_some();
            let screen = self.screen();
            assert!(
                screen.contains(text) || !exited,
                "no {text:?} in:\n{screen}"
            );
            screen.contains(text)
        });
    }

    pub fn type_in(&mut self, keys: &str) {
        self.master
            .as_ref()
            .unwrap()
            .write_all(keys.as_bytes())
            .unwrap();
    }

    pub fn hang_up(&mut self) {
        self.master = None;
    }

    pub fn exit_code(&mut self) -> Option<i32> {
        wait_for("llmjob to exit", || {
            (self.screen(), self.child.try_wait().unwrap()).1
        })
        .code()
    }
}
