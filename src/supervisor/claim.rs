//! Taking an endpoint's name and its port, for a new endpoint or for one that has lost its supervisor.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::ports::Ports;
use crate::config::{DesiredState, Home, Supervision};
use crate::error::{Error, Result};
use crate::gateway::listener::Listener;
use crate::gateway::server;
use crate::os::files;
use crate::os::process::Process;
use crate::registry::endpoints::{self, name_taken, ports_of_others};
use crate::registry::{EndpointDir, Lease, Record, Secrets};
use crate::types::status::State;
use crate::types::units::Port;

/// What a supervisor is to look after.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Assignment {
    /// A new endpoint, or the same one again if it has lost its supervisor.
    Serve {
        desired: Box<DesiredState>,
        /// About flags that mean nothing on its target.
        warnings: Vec<String>,
        /// Set if the user chose its name. It then takes over the keys and the batches of the last endpoint of that name
        /// here, unless that started before this time: a later one elsewhere may have had keys removed.
        inherits_since: Option<Timestamp>,
        /// Whether it takes over the port and the owner's key of the last endpoint of its name too.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        is_restart: bool,
    },
    /// A detached endpoint, on its old port unless another is given.
    Attach { name: String, port: Option<Port> },
}

impl Assignment {
    /// Where the endpoint's last supervisor ran, or where its first is meant to.
    pub fn folder(&self, home: &Home) -> Option<String> {
        match self {
            Self::Serve { desired, .. } => desired.command_line.folder.clone(),
            Self::Attach { name, .. } => {
                EndpointDir::of(home, name)
                    .ok()?
                    .record()
                    .ok()?
                    .desired
                    .command_line
                    .folder
            }
        }
    }
    pub fn name(&self) -> &str {
        match self {
            Self::Serve { desired, .. } => &desired.name,
            Self::Attach { name, .. } => name,
        }
    }
}

pub(super) struct Claim {
    pub dir: EndpointDir,
    pub record: Record,
    pub secrets: Secrets,
    pub ports: Vec<server::ServedPort>,
    pub lease: Lease,
    pub warnings: Vec<String>,
}

pub(super) fn claim(home: &Home, assignment: Assignment) -> Result<Claim> {
    let dir = EndpointDir::of(home, assignment.name())?;
    let lock = dir.wait_for_lock()?;
    if let Some(record) = dir.read()?.filter(|record| !record.has_ended()) {
        check_can_adopt(&record, &assignment)?;
    }
    let starting = || name_taken(assignment.name(), "is just starting");
    let _lock = lock.ok_or_else(starting)?;
    let lease = dir.take_lease()?.ok_or_else(starting)?;
    // Only now can nobody else change it.
    let existing = dir.read()?.filter(|record| !record.has_ended());
    if let Some(record) = &existing {
        check_is_meant(record, &assignment)?;
    }
    let is_new = existing.is_none();
    let is_restart = is_new
        && matches!(
            assignment,
            Assignment::Serve {
                is_restart: true,
                ..
            }
        );
    let port = if is_restart {
        Some(Port::Fixed(dir.record()?.port))
    } else {
        port_for(&assignment, existing.as_ref())
    };
    let inherits = match (&assignment, dir.read()?) {
        (
            Assignment::Serve {
                inherits_since: Some(since),
                ..
            },
            Some(last),
        ) => last.status.started_at() >= Some(*since),
        _ => false,
    };
    let (mut record, mut warnings) = match (existing, assignment) {
        (Some(record), _) => (record, Vec::new()),
        (
            None,
            Assignment::Serve {
                desired, warnings, ..
            },
        ) => (Record::new(*desired), warnings),
        (None, Assignment::Attach { name, .. }) => {
            let error = Error::new(format!("the endpoint {name} has ended"));
            return Err(error.with_hint(format!(
                "`llmjob status` says why, and `llmjob restart {name}` serves it again"
            )));
        }
    };

    note_folder(&mut record.desired)?;
    record.desired.anchor_certificate()?;
    let listener = listen(home, &record.desired, port)?;
    record.port = listener.address.port();
    let secrets = if is_restart {
        Secrets::with_key(dir.secrets()?.api_key)?
    } else if is_new {
        Secrets::generate()?
    } else {
        dir.secrets()?
    };
    let ports = Ports::around(listener, &record.desired, &secrets, &dir.trust())?;
    if is_new {
        if !inherits && !files::entries(&dir.keys()).is_empty() {
            warnings.push(format!(
                "the personal keys of an earlier {} do not open this one: keys carry over only under --name, on the same machine",
                dir.name()
            ));
        }
        dir.begin(home, &secrets, inherits)?;
    }
    warnings.extend(ports.warning);
    dir.clear_requests();
    record.forwarding_port = ports.for_forwarding;
    record.supervisor = Some(Process::of(std::process::id()));
    record.status.url = ports.url;
    record.status.host = Some(crate::os::hostname());
    record.status.time_zone = Some(crate::text::time_zone());
    record.status.pid = Some(std::process::id());
    let state = if record.plan.is_some() {
        State::Reconnecting
    } else {
        State::Queued
    };
    record
        .status
        .change(state, format!("preparing {}", record.desired.targets()));
    dir.save(&record)?;
    dir.save_locator(&record);
    Ok(Claim {
        dir,
        record,
        secrets,
        ports: ports.all,
        lease,
        warnings,
    })
}

/// Refuses to run in a folder from which the endpoint's relative paths would mean other models.
fn note_folder(desired: &mut DesiredState) -> Result<()> {
    let here = files::current_folder();
    if let Some(folder) = desired
        .needed_folder()
        .filter(|folder| here.as_deref() != Some(folder))
    {
        let problem = format!("{} has a model whose path starts at {folder}", desired.name);
        return Err(Error::new(problem).with_hint(
            "run this from that folder; if it has moved, stop the endpoint, and serve the model from where it is now",
        ));
    }
    desired.command_line.folder = here;
    Ok(())
}

fn listen(home: &Home, desired: &DesiredState, port: Option<Port>) -> Result<Listener> {
    let options = desired.endpoint();
    let their_ports = ports_of_others(home, Some(&desired.name));
    match Listener::bind(options.bind, port, &their_ports) {
        // Nobody is there to choose another, and on a second login node its old port may be anyone's.
        Err(_)
            if desired.supervision != Supervision::Attended && options.port == Some(Port::Auto) =>
        {
            Listener::bind(options.bind, options.port, &[])
        }
        listener => listener.map_err(|error| taken_by_sibling(home, port).unwrap_or(error)),
    }
}

fn taken_by_sibling(home: &Home, port: Option<Port>) -> Option<Error> {
    let other = endpoints::live(home)
        .find(|other| other.is_supervised() && port == Some(Port::Fixed(other.port)))?;
    let name = &other.desired.name;
    let error = Error::new(format!(
        "port {} is taken by your endpoint {name}",
        other.port
    ));
    Some(error.with_hint(format!("use --port auto, or run `llmjob stop {name}`")))
}

fn check_is_meant(record: &Record, assignment: &Assignment) -> Result<()> {
    if let Assignment::Serve { desired, .. } = assignment
        && !record.is_meant_by(desired)
    {
        return Err(name_taken(
            &desired.name,
            "exists, with other models or options",
        ));
    }
    if matches!(assignment, Assignment::Attach { .. }) && record.desired.supervision.runs_batch() {
        return Err(Error::new(format!(
            "{} is an unattended batch's endpoint",
            record.desired.name
        ))
        .with_hint("run that batch's command again, and it carries on"));
    }
    Ok(())
}

fn check_can_adopt(record: &Record, assignment: &Assignment) -> Result<()> {
    check_is_meant(record, assignment)?;
    if record.is_supervised() {
        return Err(name_taken(
            &record.desired.name,
            &format!("is running at {}", record.status.url),
        ));
    }
    Ok(())
}

/// An adopted endpoint keeps the port that it had, unless another is asked for than before.
fn port_for(assignment: &Assignment, existing: Option<&Record>) -> Option<Port> {
    let asked_before = existing.and_then(|record| record.desired.endpoint().port);
    let asked = match assignment {
        Assignment::Serve { desired, .. } => desired
            .endpoint()
            .port
            .filter(|port| Some(*port) != asked_before),
        Assignment::Attach { port, .. } => *port,
    };
    asked.or(existing.map(|record| Port::Fixed(record.port)))
}
