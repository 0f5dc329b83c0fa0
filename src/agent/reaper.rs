//! The small process above the agent. If the agent dies, this kills what it left and says so.

use std::path::Path;
use std::time::Duration;

use super::node_folder::NodeFolder;
use crate::error::Result;
use crate::os::role::Role;
use crate::os::{files, process_tree};
use crate::types::{Ending, ExitRecord, job_files};

/// The status that a shell gives a process which TERM ended.
const TERMINATED: u8 = 143;
/// Longer than the engines' grace, and shorter than a scheduler's.
const AGENT_GRACE: Duration = Duration::from_secs(4);

pub(crate) async fn run(folder: &Path, orders: Option<&Path>) -> Result<u8> {
    // A job that was requeued has had its turn, and one that was withdrawn is not wanted.
    if [job_files::EXIT_RECORD, job_files::CLOSED]
        .iter()
        .any(|note| folder.join(note).exists())
    {
        say("this job is not wanted any more, so it exits").await;
        return Ok(0);
    }
    let started = std::time::Instant::now();
    let scratch = files::socket_folder()?;
    let node_folder = NodeFolder::claim();
    let mut agent = Role::Agent.command()?;
    agent
        .arg(folder)
        .arg(orders.unwrap_or(&folder.join(job_files::ORDERS)))
        .arg(scratch.path())
        .arg(
            node_folder
                .as_ref()
                .map_or(scratch.path(), |folder| &folder.path),
        );
    let status = process_tree::run(&mut agent, AGENT_GRACE).await?;
    std::fs::remove_file(folder.join(job_files::ADDRESS)).ok();
    let exit_record = folder.join(job_files::EXIT_RECORD);
    if !exit_record.exists() {
        say(&format!(
            "the agent died with status {status}; its engines were stopped"
        ))
        .await;
        files::write_json(
            &exit_record,
            &ExitRecord {
                ending: Ending::Died,
                ran: started.elapsed(),
                is_second_hand: false,
            },
            files::PRIVATE,
        )?;
    }
    // A pod's folder goes with it, but Kubernetes keeps this file's contents in the pod's status.
    if orders.is_some() {
        std::fs::read(&exit_record)
            .and_then(|words| std::fs::write("/dev/termination-log", words))
            .ok();
        if let Ok(Some(record)) = files::read_json(&exit_record) {
            return Ok(status_of_pod(&record, status));
        }
    }
    Ok(status)
}

/// The first pod to fail ends its Job's others, and gives the Job its reason. So among several, exactly the one where
/// the end began must fail. And an evicted pod is gone in a moment: its Job notes the eviction only if it failed.
fn status_of_pod(record: &ExitRecord, of_agent: u8) -> u8 {
    if record.is_second_hand {
        0
    } else if record.ending == Ending::Signalled {
        TERMINATED
    } else if super::peers::own_rank().is_some() {
        of_agent.max(1)
    } else {
        of_agent
    }
}

async fn say(words: &str) {
    let log = super::log::AgentLog::to_stderr();
    log.say(words);
    log.close().await;
}
