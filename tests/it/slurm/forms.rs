//! Finding the partition, the GPUs and the form of request that a site accepts.

use std::fs;

use crate::support::*;

/// Makes `sbatch` refuse any request that matches a shell pattern, and note each that it gets with its time.
fn refuse(world: &World, pattern: &str) {
    let note = "echo \"$(date +%s.%N) $*\" >>$notes/sbatch";
    world.wrap("sbatch", &format!("{note}\ncase \"$*\" in {pattern}) echo 'sbatch: error: Nein.' >&2; exit 1;; esac\nexec $real \"$@\""));
}

/// The arguments that serve a GGUF of this many GiB on the stand-in.
pub(super) fn model_of(world: &World, gibibytes: u64) -> String {
    world.install(&example("stand-in"), "llama-server");
    world.write("notes/m.gguf", weights::gguf(4096));
    let file = fs::File::options()
        .write(true)
        .open(world.path("notes/m.gguf"));
    file.unwrap().set_len(gibibytes << 30).unwrap();
    format!("{} --on cluster --context 2048", world.path("notes/m.gguf"))
}

fn of_job(world: &World, format: &str) -> String {
    world
        .cluster
        .on("login root", &format!("/usr/bin/squeue -h -o '{format}'"))
        .ok()
}

#[test]
fn a_site_that_refuses_for_several_reasons_at_once_is_served_and_remembered() {
    let world = World::slurm();
    refuse(&world, "*--partition*|*--mem*|*--gres*");
    let serve = || {
        world
            .llmjob(&format!("serve --detach {}", world.stand_in("")))
            .outcome()
    };
    assert_has(
        &serve().stderr,
        &[
            "the request has --gpus-per-node=N, no --mem, no --partition",
            "ready",
        ],
    );
    assert_eq!(of_job(&world, "%P %C"), "devel 4");
    let tries = world.notes("sbatch");
    let times: Vec<f64> = tries
        .iter()
        .map(|line| line.split(' ').next().unwrap().parse().unwrap())
        .collect();
    let of_trials = &times[..times.len() - 1];
    assert!(
        of_trials.len() <= 24 && of_trials.windows(2).all(|pair| pair[1] - pair[0] >= 1.0),
        "{tries:#?}"
    );

    world.llmjob("stop").ok();
    assert_has(&serve().stderr, &["no --mem", "ready"]);
    assert_eq!(world.notes("sbatch").len(), tries.len() + 3);
}

#[test]
fn one_of_two_flags_or_of_four_partitions_is_found_and_nothing_dearer_or_preempting_is_taken() {
    let partitions = "PartitionName=a\nPartitionName=b\nPartitionName=c\nPartitionName=d\n\
                      PartitionName=dear TRESBillingWeights=CPU=50\nPartitionName=urgent PriorityTier=100";
    let world = World::slurm_by(&[("CLUSTER_PARTITIONS", partitions)]);
    let plan = || {
        fs::remove_file(world.path("state/targets.json")).ok();
        world.llmjob(&format!("serve --dry-run {}", world.stand_in("")))
    };
    let accept_only = |pattern: &str| {
        world.wrap("sbatch", &format!("case \"$* \" in {pattern}) exec $real \"$@\";; esac; echo 'sbatch: error: Nein.' >&2; exit 1"));
    };
    accept_only("*--partition=d\\ *|*--partition=urgent*");
    assert_has(&plan().ok(), &["--partition=d"]);
    accept_only("*--cpus-per-task*) ;; *--mem*");
    let script = plan().ok();
    assert!(
        script.contains("--mem") && !script.contains("--cpus-per-task"),
        "{script}"
    );
    accept_only("*--partition=dear*|*--partition=urgent*");
    plan().fails(1, &["--partition dear, which costs more"]);
}

#[test]
fn a_sites_limit_on_cpus_is_kept_and_a_move_to_another_partition_is_told() {
    let world = World::slurm_by(&[
        (
            "CLUSTER_PARTITIONS",
            "PartitionName=gpu Default=YES QOS=small\nPartitionName=other QOS=small",
        ),
        (
            "CLUSTER_ACCOUNTS",
            "add qos small MaxTRESPerJob=cpu=2\nadd account lab\nadd user alice account=lab",
        ),
        (
            "CLUSTER_LUA",
            "function slurm_job_submit(job) job.partition = 'other'; return slurm.SUCCESS end\n\
                         function slurm_job_modify() return slurm.SUCCESS end",
        ),
    ]);
    let outcome = world
        .llmjob(&format!("serve --detach {}", world.stand_in("-p gpu")))
        .outcome();
    assert_has(
        &outcome.stderr,
        &["moves the job from gpu to other", "ready"],
    );
    assert_eq!(of_job(&world, "%P %C"), "other 2");
}

#[test]
fn what_the_user_asked_for_is_never_dropped() {
    let world = World::slurm();
    refuse(&world, "*--mem*");
    world
        .llmjob(&format!("serve {}", world.stand_in("--mem 2G -p gpu")))
        .fails(1, &["Nein.", "mem-flag = "]);
    let tries = world.notes("sbatch");
    assert!(
        tries
            .iter()
            .all(|line| line.contains("--mem=2048M") && line.contains("--partition=gpu")),
        "{tries:#?}"
    );
}

#[test]
fn a_job_with_too_little_memory_or_no_gpu_is_released_with_the_reason() {
    let world = World::slurm();
    refuse(&world, "*--mem*");
    world
        .llmjob(&format!(
            "serve {} --port auto --env LOAD_MS=60000",
            model_of(&world, 19)
        ))
        .fails(1, &["has given the job 4.0 GiB of memory", "--cpus"]);
    world.assert_ended("failed");
    world.wrap("sbatch", r#"for word; do shift; case $word in --gres*) ;; *) set -- "$@" "$word";; esac; done; exec $real "$@""#);
    world
        .llmjob(&format!("serve {}", world.stand_in("--env LOAD_MS=60000")))
        .fails(1, &["has given the job no GPU", "gpu-flag"]);
    world.assert_released();
}

#[test]
fn where_every_partition_shows_a_way_to_preempt_none_that_preempts_others_is_taken() {
    let partitions = "PartitionName=devel MaxTime=30 Default=YES\nPartitionName=gpu\nPartitionName=urgent PriorityTier=100";
    let world = World::slurm_by(&[("CLUSTER_PARTITIONS", partitions)]);
    let serve = format!("serve --detach {}", world.stand_in("--time 4h"));
    let outcome = world.llmjob(&serve).outcome();
    assert_has(&outcome.stderr, &["a job in gpu can be preempted"]);
    assert_eq!(world.status()["state"], "ready");
    assert_eq!(of_job(&world, "%P"), "gpu");
}

#[test]
#[ignore = "scripts/test --full"]
fn no_job_is_renewed_in_a_partition_for_trials_unless_it_is_named() {
    let mut world = World::slurm();
    world.llmjob("init --on cluster").ok();
    world.target = String::new();
    for (options, partition) in [
        ("--time 4h", "gpu"),
        ("--for 1d", "gpu"),
        ("--for 1d -p devel", "devel"),
    ] {
        world.serve(options);
        assert_eq!(of_job(&world, "%P"), partition);
        world.llmjob("stop").ok();
    }
    world.serve("--time 15s");
    assert_eq!(of_job(&world, "%P"), "devel");
    world.llmjob("set m --for 1h").ok();
    let id = world.wait_for_job(2)["jobs"][1]["id"]
        .as_str()
        .unwrap()
        .to_owned();
    assert_has(&of_job(&world, "%i %P"), &[&format!("{id} gpu")]);
}

#[test]
fn gpus_are_counted_by_the_size_in_their_name_and_slices_are_never_joined() {
    let partitions = "PartitionName=small Default=YES Nodes=gpu01\nPartitionName=sliced Nodes=gpu02\nPartitionName=both";
    let world = World::slurm_by(&[
        ("CLUSTER_GRES", "gpu:v100-16:4 gpu:nvidia_a100_3g.20gb:4"),
        ("CLUSTER_PARTITIONS", partitions),
    ]);
    let model = model_of(&world, 19);
    let plan = |options: &str| world.llmjob(&format!("serve {model} --dry-run {options}"));
    assert_has(&plan("").ok(), &["--gres=gpu:2"]);
    assert_has(&plan("-p both").ok(), &["--gres=gpu:v100-16:2"]);
    plan("-p sliced").fails(1, &["does not fit in 1 GPU", "MIG slices"]);
    plan("-p both --gpus nvidia_a100_3g.20gb:2").fails(1, &["MIG slices cannot work together"]);
}

#[test]
fn a_labs_file_describes_a_site_and_the_report_holds_no_key_or_prompt() {
    let world = World::slurm();
    let entry = "[[site]]\nname = 'Ours'\nsource = 'the wiki'\nwas-run = true\nsigns = [{ cluster = 'test' }]\n";
    let facts = "store = '$WORK/{user}-models'\ncharges = { devel = 2.5 }\nrules = ['be kind']\nrequest = { gpu-flag = '--gpus={}' }";
    world.write("state/sites.toml", format!("{entry}{facts}"));
    let outcome = world
        .llmjob(&format!(
            "serve --detach {}",
            world.stand_in("--env TOKEN=hush")
        ))
        .outcome();
    assert_has(
        &outcome.stderr,
        &[
            "this looks like Ours (the wiki)",
            "at Ours, be kind",
            "--gpus=N",
        ],
    );
    assert_eq!(
        world.llmjob("gpus --on cluster --json").json()[0]["charge"],
        2.5
    );
    http::content(
        outcome.stdout.trim(),
        json!({ "messages": [{ "role": "user", "content": "my secret" }] }),
    );

    world
        .llmjob("doctor --on cluster --report report.txt")
        .outcome();
    let report = world.read("home/report.txt");
    assert_has(
        &report,
        &[
            "Slurm 2",
            "USER-models",
            "sbatch --test-only",
            "to start at",
            "the supervisor of m",
            "is ready",
        ],
    );
    let key = world
        .read("state/endpoints/m/secrets.json")
        .split('"')
        .find(|word| word.starts_with("llmjob-"))
        .unwrap()
        .to_owned();
    assert!(
        ["alice", "hush", "my secret", &key]
            .iter()
            .all(|secret| !report.contains(secret)),
        "{report}"
    );

    world.write("state/sites.toml", format!("{entry}trust-network = true"));
    world
        .llmjob(&format!("serve --dry-run {}", world.stand_in("")))
        .fails(2, &["sites.toml, line 6", "trust-network"]);
}

#[test]
fn start_up_files_that_ask_or_start_another_shell_are_got_past_and_one_that_hangs_is_named() {
    let world = World::slurm();
    world.write(
        "cluster/home/alice/.bashrc",
        "read -p 'Which project? ' a; read b\n",
    );
    world.write(
        "cluster/home/alice/.bash_profile",
        ". ~/.bashrc; export MARK=1; exec $SHELL -l\n",
    );
    world.configure("[profiles.'slurm:cluster']\nsetup = ['[ $MARK = 1 ]']");
    http::assert_answers(&world.serve(""));
    world.llmjob("stop").ok();

    world.write(
        "cluster/home/alice/.bashrc",
        "until [ \"$a\" = yes ]; do echo 'Agree?'; read a || exit; done\n",
    );
    world
        .llmjob(&format!("serve {}", world.stand_in("")))
        .fails(
            1,
            &[
                "start-up files on cluster do not finish",
                "Agree?",
                "~/.bashrc",
            ],
        );
}
