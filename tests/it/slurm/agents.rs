//! The copies of the agent in a user's home.

use std::fs;

use crate::support::*;

const COPIES: &str = "cluster/home/alice/.local/share/llmjob/bin";

fn copies(world: &World) -> Vec<String> {
    let entries = fs::read_dir(world.path(COPIES)).unwrap();
    let mut names: Vec<_> = entries
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    names.retain(|name| !name.ends_with(".in-use"));
    names.sort();
    names
}

#[test]
fn it_is_sent_compressed_and_arrives_whole() {
    let world = World::slurm_at_first_contact(&[]);
    world.wrap("gzip", "tee $notes/sent | $real \"$@\"");
    http::assert_answers(&world.serve(""));

    let original = fs::read(LLMJOB).unwrap();
    assert!(fs::read(world.path(&format!("{COPIES}/{}", copies(&world)[0]))).unwrap() == original);
    let sent = fs::metadata(world.path("notes/sent")).unwrap().len() as usize;
    assert!(sent < original.len() / 2, "{sent} of {}", original.len());
}

#[test]
fn other_builds_copies_go_unless_a_job_or_a_process_relies_on_them() {
    let world = World::slurm();
    let own = copies(&world).remove(0);
    let others = "cd .local/share/llmjob
        touch -d '1 hour ago' bin/llmjob-{unused,unused.in-use,queued,marked,finished}
        touch bin/llmjob-marked.in-use
        for job in queued finished; do mkdir -p jobs/llmjob-$job; echo \"exec $PWD/bin/llmjob-$job\" >jobs/llmjob-$job/job.sh; done
        touch jobs/llmjob-finished/end.json";
    world.cluster.on("login alice", others).ok();
    world.serve("");

    let mut kept = [own.as_str(), "llmjob-marked", "llmjob-queued"];
    kept.sort();
    assert_eq!(copies(&world), kept);
}
