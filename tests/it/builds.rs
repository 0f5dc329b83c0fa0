//! llmjob as its users get it: from a release archive, from its package, and from git.

use std::fs;

use crate::support::*;

fn built(path: &str) -> String {
    format!(
        "{}/{path}",
        std::env::var("LLMJOB_BUILDS").expect("run this through scripts/test --full")
    )
}

#[test]
#[ignore = "scripts/test --full"]
fn each_serves_from_slurm() {
    let world = World::slurm();
    for program in ["archive/llmjob", "package/bin/llmjob", "git/bin/llmjob"].map(built) {
        let arguments = shlex::split(&format!("serve --detach {}", world.stand_in(""))).unwrap();
        http::assert_answers(&world.command(&program).args(arguments).ok());
        world.command(&program).arg("stop").ok();
        world.assert_ended("stopped");
    }
}

#[test]
#[ignore = "scripts/test --full"]
fn the_archive_has_completions_and_a_manual() {
    let read = |path: &str| fs::read_to_string(built(&format!("archive/{path}"))).unwrap();
    for script in ["llmjob.bash", "_llmjob", "llmjob.fish"] {
        assert_has(
            &read(&format!("completions/{script}")),
            &["serve", "linger"],
        );
    }
    assert_has(&read("man/man1/llmjob-serve.1"), &["SYNOPSIS", "linger"]);
    assert!(!fs::exists(built("archive/man/man1/llmjob-supervise.1")).unwrap());
}
