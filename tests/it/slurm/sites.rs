//! The quirks of real sites, staged by wrapping Slurm's commands and by changing the cluster's own files.

use std::fs;

use crate::support::*;

#[test]
fn a_chatty_profile_a_banner_and_hostile_variables_change_nothing() {
    let world = World::slurm();
    let variables = "SQUEUE_FORMAT=%u SQUEUE_STATES=F SLURM_TIME_FORMAT=relative SBATCH_WAIT=1 SLURM_CPU_BIND=bad SBATCH_ACCOUNT=lab";
    append(
        world.path("cluster/home/alice/.bashrc"),
        "printf 'Welcome! 42'\n",
    );
    append(
        world.path("cluster/home/alice/.bash_profile"),
        &format!("printf 'Quota: 93%%'; read -r _; export {variables}\n"),
    );
    world.wrap(
        "sbatch",
        "echo 'Balance: 4000 SU'; $real \"$@\"; code=$?; echo 'Call 555 0100'; exit $code",
    );
    let url = world.serve("");
    assert!(
        !http::post(&url, "/v1/echo", &json!({})).1["env"]
            .to_string()
            .contains("SLURM_CPU_BIND=bad")
    );
    assert_eq!(
        world.cluster.on("login root", "squeue -h -o %i,%a").ok(),
        format!("{},lab", world.status()["jobs"][0]["id"].as_str().unwrap())
    );
    world.llmjob("stop").ok();
    world.assert_ended("stopped");
}

#[test]
fn an_sbatch_that_times_out_after_queueing_makes_exactly_one_job() {
    let world = World::slurm();
    let timed_out =
        "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation";
    world.wrap(
        "sbatch",
        &format!("$real \"$@\" >/dev/null 2>&1; echo '{timed_out}' >&2; exit 1"),
    );
    http::assert_answers(&world.serve("--for 1h"));
    world.llmjob("stop").ok();
    world.assert_ended("stopped");
    assert_eq!(world.jobs_ever(), 1);
}

#[test]
fn the_link_tells_of_a_running_job_when_squeue_fails_or_is_rationed() {
    let world = World::slurm();
    world.wrap("squeue", "echo >>$notes/queries; [ -e $notes/mended ] && exec $real \"$@\"; echo 'Unable to contact slurm controller' >&2; exit 1");
    let url = world.serve("--for 1h");
    wait_until("failed queries", || !world.notes("queries").is_empty());
    http::assert_answers(&url);
    fs::write(world.path("notes/mended"), "").unwrap();
    world.llmjob("stop").ok();
    assert_eq!(world.jobs_ever(), 1);

    fs::remove_file(world.path("notes/queries")).unwrap();
    world.configure("[profiles.'slurm:cluster']\npoll = '2m'");
    http::assert_answers(&world.serve(""));
    assert!(world.notes("queries").len() <= 1);
}

#[test]
fn a_whole_node_site_that_rejects_our_flags_is_served_through_a_profile() {
    let world = World::slurm_with("PartitionName=whole OverSubscribe=EXCLUSIVE PreemptMode=OFF");
    world.wrap("sbatch", "case \"$*\" in *--gres*|*--mem*) echo 'sbatch: error: no --gres or --mem here' >&2; exit 1;; esac; exec $real \"$@\"");
    world
        .llmjob(&format!("serve {}", world.stand_in("-p whole --mem 2G")))
        .fails(1, &["no --gres or --mem here", "gpu-flag"]);
    world.configure("[profiles.'slurm:cluster']\npartition = 'whole'\ngpu-flag = '--gpus-per-node={}'\nmem-flag = ''");
    world.serve("");
    wait_until("the node to be filled", || {
        world.status()["models"][0]["replicas"] == 4
    });
}

#[test]
fn a_job_that_can_never_start_is_withdrawn_at_once() {
    let world = World::slurm_with("EnforcePartLimits=NO");
    // The limit that counts is hidden, as a QOS's would be.
    world.wrap("sinfo", "$real \"$@\" | sed 's/|30:00|/|infinite|/'");
    world.wrap("sbatch", "[ \"$1\" = --test-only ] || exec $real \"$@\"");
    world
        .llmjob(&format!("serve {}", world.stand_in("--time 2h")))
        .fails(
            1,
            &["can never start", "Slurm holds it for Partition", "--time"],
        );
    world.assert_ended("failed");
}

#[test]
fn a_job_waits_out_maintenance_and_drained_nodes() {
    let reserve = "create reservation ReservationName=m StartTime=now Duration=60 Users=root Flags=MAINT Nodes=ALL";
    let drain = "update NodeName=gpu[01-02] State=DRAIN Reason=repairs";
    // Slurm's trial of a job gives a start after a reservation, but refuses it for drained nodes.
    let outages = [
        (reserve, "delete ReservationName=m", false),
        (drain, "update NodeName=gpu[01-02] State=RESUME", true),
    ];
    for (begin, end, is_open_ended) in outages {
        let world = World::slurm();
        world
            .cluster
            .on("login root", &format!("scontrol {begin}"))
            .ok();
        let report = world.llmjob("doctor --on cluster").outcome().stdout;
        let serving = world.spawn(&format!("serve {}", world.stand_in("")));
        wait_until("a pending job", || {
            !world
                .cluster
                .on("login root", "squeue -h -t pending")
                .ok()
                .is_empty()
        });
        if is_open_ended {
            assert_has(
                &report,
                &["no node in devel can take the job now", "sinfo -R"],
            );
            assert_has(
                &serving.stderr(),
                &["it will wait if the nodes are drained or down"],
            );
        } else {
            assert_has(&report, &["the GPU flag are accepted"]);
        }
        world
            .cluster
            .on("login root", &format!("scontrol {end}"))
            .ok();
        http::assert_answers(world.wait_for("ready")["url"].as_str().unwrap());
        assert_eq!(world.jobs_ever(), 1);
    }
}

#[test]
fn a_set_up_line_that_fails_is_named_and_makes_no_submission_loop() {
    let world = World::slurm();
    world.configure("[profiles.'slurm:cluster']\nsetup = ['module load cuda']");
    world
        .llmjob(&format!("serve {}", world.stand_in("")))
        .fails(
            1,
            &["module: command not found", "failed: module load cuda"],
        );
    assert_eq!(world.jobs_ever(), 0);
    world.configure("[profiles.'slurm:cluster']\nsetup = ['[ $(hostname) = login ]']");
    world
        .llmjob(&format!("serve {}", world.stand_in("--for 1h")))
        .fails(1, &["set-up line failed"]);
    assert_eq!(world.jobs_ever(), 3);
}

#[test]
fn a_whole_node_site_whose_slurm_knows_no_gpus_is_served_by_the_example_profile() {
    let conf = "PartitionName=mi210x4 OverSubscribe=EXCLUSIVE PreemptMode=OFF";
    let mut world = World::slurm_by(&[("CLUSTER_CONF", conf), ("CLUSTER_GRES", "")]);
    world.configure(
        &fs::read_to_string(repository("examples/config.toml"))
            .unwrap()
            .replace("amd-login", "cluster"),
    );
    world.target = "--on amd".into();
    // Only the node's own driver can say which GPUs there are.
    world.wrap(
        "nvidia-smi",
        "[ $(hostname) != login ] && for n in 0 1 2 3; do echo GPU-$n, 65536, 0, 0, 50, 30, Stub; done",
    );
    let url = world.serve("");
    wait_until("the node to be filled", || {
        world.status()["models"][0]["replicas"] == 4
    });
    let gpus = (0..8).map(|_| {
        let env = http::post(&url, "/v1/echo", &json!({ "prompt": "Hi" })).1["env"].to_string();
        env.split_once("_VISIBLE_DEVICES=")
            .unwrap()
            .1
            .split('"')
            .next()
            .unwrap()
            .to_owned()
    });
    assert_eq!(std::collections::BTreeSet::from_iter(gpus).len(), 4);
    assert_eq!(world.cluster.on("login root", "squeue -h -o %C").ok(), "16");
}

#[test]
fn a_job_on_another_cluster_is_watched_and_cancelled_there() {
    let world = World::slurm();
    world.wrap("sbatch", "$real \"$@\" | sed 's/$/;gpu/'");
    // Without the option, the default cluster answers, and has no such job.
    let elsewhere = r#"for word; do shift; [ "$word" = --clusters=gpu ] && there=1 || set -- "$@" "$word"; done
        [ -z "$there" ] || exec $real "$@""#;
    for program in ["squeue", "scancel"] {
        world.wrap(program, elsewhere);
    }
    http::assert_answers(&world.serve(""));
    assert_eq!(
        world.status()["jobs"][0]["id"],
        world
            .cluster
            .on("login root", "/usr/bin/squeue -h -o %i")
            .ok()
    );
    world.llmjob("stop").ok();
    assert_eq!(
        world
            .cluster
            .on("login root", "/usr/bin/squeue -h -t all -o %T")
            .ok(),
        "CANCELLED"
    );
}

#[test]
fn a_job_that_has_taken_the_id_of_ours_is_never_cancelled() {
    let world = World::slurm();
    world.serve("");
    let id = world.status()["jobs"][0]["id"].clone();
    world.kill_supervisor();
    world.cluster.cancel(&id);
    wait_until("the job to go", || world.cluster.jobs().is_empty());
    // A controller that has lost its state counts from the start again.
    world
        .cluster
        .on(
            "login root",
            "scontrol shutdown slurmctld; while pgrep -x slurmctld; do sleep 0.1; done",
        )
        .ok();
    append(
        world.path("cluster/etc/slurm/slurm.conf"),
        &format!("FirstJobId={}\n", id.as_str().unwrap()),
    );
    world
        .cluster
        .on(
            "login root",
            &format!(
                "rm {}*; /usr/sbin/slurmctld -c",
                world.path("cluster/spool/job_state")
            ),
        )
        .ok();
    assert_eq!(
        world
            .on_login("sbatch --parsable --hold -o /dev/null --wrap true")
            .ok(),
        id
    );
    world.llmjob("stop").ok();
    assert_eq!(world.status()["state"], "ended");
    assert_eq!(
        world.on_login("squeue -h -o %i,%T").ok(),
        format!("{},PENDING", id.as_str().unwrap())
    );
}

#[test]
fn a_site_that_hides_its_nodes_still_gives_a_gpu() {
    let world = World::slurm_with("PrivateData=nodes");
    assert_ne!(
        world.cluster.on("login alice", "sinfo").outcome().code,
        Some(0)
    );
    http::assert_answers(&world.serve("--time 2h"));
    let job = world
        .cluster
        .on("login root", "squeue -h -O Partition:10,tres-per-node")
        .ok();
    assert!(job.starts_with("gpu ") && job.ends_with("gpu:1"), "{job}");
    world.llmjob("stop").ok();
    world.assert_ended("stopped");
}

#[test]
fn memory_to_spare_is_cut_to_the_partitions_limit() {
    let world = World::slurm_by(&[(
        "CLUSTER_PARTITIONS",
        "PartitionName=gpu Default=YES MaxMemPerNode=1500 DefMemPerCPU=100",
    )]);
    http::assert_answers(&world.serve(""));
    assert_eq!(
        world.cluster.on("login root", "squeue -h -o %m").ok(),
        "1500M"
    );
}

#[test]
fn a_default_cluster_without_gpus_is_refused_if_another_has_them() {
    let world = World::slurm_by(&[("CLUSTER_GRES", "")]);
    let of_all = "printf 'CLUSTER: test\\nGRES\\n(null)\\n\\nCLUSTER: wice\\nGRES\\n(null)\\ngpu:a100:4(S:0-1)\\n'";
    world.wrap(
        "sinfo",
        &format!("[ \"$1\" = --clusters=all ] || exec $real \"$@\"; {of_all}"),
    );
    for command in [
        format!("serve {}", world.stand_in("")),
        "gpus --on cluster".into(),
    ] {
        world
            .llmjob(&command)
            .fails(1, &["they are in wice", "--sbatch-arg=--clusters=wice"]);
    }
    assert_eq!(world.jobs_ever(), 0);
    http::assert_answers(&world.serve("--gpus 0"));
}

#[test]
fn a_job_folder_with_a_backslash_is_refused_before_the_queue() {
    let world = World::slurm();
    world.configure(&format!(
        "[profiles.'slurm:cluster']\njob-dir = '{}'",
        world.path("cluster/work/alice/a\\b")
    ));
    world
        .llmjob(&format!("serve {}", world.stand_in("")))
        .fails(1, &["backslash", "job-dir"]);
    assert_eq!(world.jobs_ever(), 0);
}
