//! Any OpenAI-compatible server, from the user's command line.

mod server;

use super::{EngineDefinition, EngineServer, Launch, Weights};
use crate::error::Result;

pub(super) struct CommandEngine;

impl EngineDefinition for CommandEngine {
    fn name(&self) -> &'static str {
        "command"
    }

    fn title(&self) -> &'static str {
        "the command"
    }

    fn program(&self) -> Option<&'static str> {
        None
    }

    fn weights(&self) -> Weights {
        Weights::ItsOwn
    }

    fn server(&self, launch: Launch) -> Result<Box<dyn EngineServer>> {
        Ok(Box::new(server::CommandServer {
            name: launch.name,
            line: launch.program,
        }))
    }
}
