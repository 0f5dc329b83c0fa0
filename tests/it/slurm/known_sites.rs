//! The bare command against real sites' documented rules, staged with Slurm's own accounts, limits and submit plugin.

use std::process::Command;

use crate::support::*;

#[derive(Default)]
struct Site {
    partitions: &'static str,
    gres: &'static str,
    features: &'static str,
    conf: &'static str,
    /// For `sacctmgr`. Without any, alice has the one account `lab`.
    accounts: &'static str,
    /// The body of `slurm_job_submit`, which sees the request as `job`.
    policy: &'static str,
    /// What the site's wrapper of `sbatch` does first.
    wrapper: &'static str,
    profile: &'static str,
}

const ONE_ACCOUNT: &str = "add account lab\nadd user alice account=lab";
const TWO_ACCOUNTS: &str =
    "add account cpu-lab,gpu-lab\nadd user alice account=cpu-lab,gpu-lab defaultaccount=cpu-lab";
const NEEDS_ACCOUNT: &str = "if not job.account then return refuse('Job violates policy 7') end";

impl Site {
    fn stage(&self) -> World {
        let lua = format!(
            "local function refuse(words) slurm.log_user(words) return slurm.ERROR end\n\
             function slurm_job_submit(job)\n{}\nreturn slurm.SUCCESS end",
            self.policy.replace("NEEDS_ACCOUNT", NEEDS_ACCOUNT)
        );
        let accounts = if self.accounts.is_empty() {
            ONE_ACCOUNT
        } else {
            self.accounts
        };
        let world = World::slurm_by(&[
            ("CLUSTER_PARTITIONS", self.partitions),
            ("CLUSTER_GRES", self.gres),
            ("CLUSTER_FEATURES", self.features),
            (
                "CLUSTER_CONF",
                &format!("PreemptType=preempt/none\nPreemptMode=OFF\n{}", self.conf),
            ),
            ("CLUSTER_ACCOUNTS", accounts),
            ("CLUSTER_LUA", &lua),
        ]);
        world.add_to_profile(self.profile);
        world.wrap(
            "sbatch",
            &format!(
                "echo \"$*\" >>$notes/sbatch\n{}\nexec $real \"$@\"",
                self.wrapper
            ),
        );
        world
    }
}

/// Serves, and checks what was printed and how Slurm describes the job.
#[track_caller]
fn serves(world: &World, options: &str, printed: &[&str], described: &[&str]) {
    world.write("notes/sbatch", "");
    Command::new("chmod")
        .args(["666", &world.path("notes/sbatch")])
        .ok();
    let outcome = world
        .llmjob(&format!("serve --detach {}", world.stand_in(options)))
        .outcome();
    assert_eq!(outcome.code, Some(0), "{}", outcome.stderr);
    http::assert_answers(outcome.stdout.trim());
    assert_has(&outcome.stderr, printed);
    let id = world.status()["jobs"][0]["id"].as_str().unwrap().to_owned();
    assert_has(
        &world
            .cluster
            .on("login root", &format!("scontrol -o show job {id}"))
            .ok(),
        described,
    );
    assert!(
        world
            .notes("sbatch")
            .iter()
            .filter(|line| line.contains("--test-only"))
            .count()
            <= 24
    );
}

#[test]
fn perlmutter_wants_an_account_a_constraint_and_its_own_flag_and_renews_outside_debug() {
    let world = Site {
        partitions: "PartitionName=gpu_ss11\nPartitionName=shared_gpu_ss11",
        gres: "gpu:a100:4",
        features: "gpu,a100",
        accounts: "add qos debug maxwall=30\nadd qos regular,shared\nadd qos premium usagefactor=2\nadd account lab\n\
                   add user alice account=lab qos=debug,regular,shared,premium defaultqos=debug",
        policy: "NEEDS_ACCOUNT
            if job.partition or job.features ~= 'gpu' or not job.tres_per_job then
                return refuse('Job request does not match any supported policy.')
            end
            job.partition = job.qos == 'shared' and 'shared_gpu_ss11' or 'gpu_ss11'",
        profile: "export NERSC_HOST=perlmutter",
        ..Site::default()
    }
    .stage();
    serves(
        &world,
        "",
        &[
            "this looks like Perlmutter",
            "--gpus=N",
            "--constraint=gpu",
            "no --partition",
        ],
        &["QOS=debug", "TimeLimit=00:30:00"],
    );
    world.llmjob("stop").ok();
    serves(
        &world,
        "--for 1d",
        &["--qos=shared"],
        &["QOS=shared", "Partition=shared_gpu_ss11"],
    );
    for line in world.notes("sbatch") {
        assert!(
            line.contains("--gpus=") && line.contains("--constraint=gpu"),
            "what was found is not remembered: {line}"
        );
    }
}

#[test]
#[ignore = "scripts/test --full"]
fn delta_asks_only_for_an_account_and_never_picks_one() {
    let world = Site {
        partitions: "PartitionName=cpu Default=YES Nodes=gpu01\nPartitionName=gpuA100x4 Nodes=gpu02 AllowAccounts=gpu-lab\n\
                     PartitionName=gpuA100x4-interactive Nodes=gpu02 MaxTime=60",
        gres: "gpu:1 gpu:nvidia_a100:4",
        accounts: TWO_ACCOUNTS,
        policy: "if job.partition ~= 'gpuA100x4' or not job.tres_per_node then return refuse('No.') end",
        ..Site::default()
    }
    .stage();
    world
        .llmjob(&format!("serve {}", world.stand_in("")))
        .fails(1, &["No.", "one of cpu-lab, gpu-lab", "gpu-flag = "]);
    assert!(
        world
            .notes("sbatch")
            .iter()
            .all(|line| !line.contains("--account"))
            && world.notes("sbatch").len() <= 24
    );
    serves(
        &world,
        "-A gpu-lab",
        &[],
        &["Partition=gpuA100x4 ", "Account=gpu-lab"],
    );
}

#[test]
#[ignore = "scripts/test --full"]
fn frontier_has_no_gres_and_keeps_models_in_the_projects_space() {
    let world = Site {
        partitions: "PartitionName=batch Default=YES OverSubscribe=EXCLUSIVE MaxTime=120\nPartitionName=extended OverSubscribe=EXCLUSIVE",
        policy: "NEEDS_ACCOUNT",
        profile: "export MEMBERWORK=$WORK; unset WORK",
        ..Site::default()
    }
    .stage();
    world.wrap("nvidia-smi", "[ $(hostname) != login ] && for n in 0 1 2 3 4 5 6 7; do echo GPU-$n, 65536, 0, 0, 50, 30, Stub; done");
    serves(
        &world,
        "",
        &[
            "Frontier",
            "no flag for GPUs",
            "--account=lab",
            "8 replicas",
        ],
        &["Account=lab"],
    );
    let report = world.llmjob("doctor --on cluster").outcome().stdout;
    assert_has(&report, &["/lab/llmjob"]);
}

#[test]
#[ignore = "scripts/test --full"]
fn lumi_is_served_from_small_g_and_never_from_its_trial_partitions() {
    let world = Site {
        partitions: "PartitionName=dev-g\nPartitionName=lumid\nPartitionName=standard-g OverSubscribe=EXCLUSIVE\nPartitionName=small-g",
        gres: "gpu:mi250:8",
        policy: "NEEDS_ACCOUNT\nif not job.partition then return refuse('Partition required') end",
        ..Site::default()
    }
    .stage();
    world.configure("[profiles.'slurm:cluster']\nstore = '$WORK/llmjob'");
    serves(
        &world,
        "",
        &["this looks like LUMI", "small-g is chosen"],
        &["Partition=small-g ", "Account=lab"],
    );
}

#[test]
#[ignore = "scripts/test --full"]
fn roihu_says_that_an_account_is_missing_by_a_limit_on_submitted_jobs() {
    let world = Site {
        partitions: "PartitionName=gputest MaxTime=15\nPartitionName=gpumedium",
        gres: "gpu:gh200:4",
        accounts: "add account none maxsubmitjobs=0\nadd account project\nadd user alice account=none,project defaultaccount=none",
        policy: "if not string.find(job.tres_per_node or '', 'gh200') then return refuse('Invalid request') end",
        ..Site::default()
    }
    .stage();
    world.configure("[profiles.'slurm:cluster']\nstore = '$WORK/llmjob'");
    world
        .llmjob(&format!("serve {}", world.stand_in("")))
        .fails(1, &["--account, one of none, project"]);
    assert_eq!(world.jobs_ever(), 0);
    serves(
        &world,
        "-A project",
        &["the GPU's type"],
        &["Partition=gpumedium", "gpu:gh200:1"],
    );
}

#[test]
#[ignore = "scripts/test --full"]
fn the_alliance_routes_the_job_and_gives_a_whole_gpu_of_a_named_type() {
    let world = Site {
        partitions: "PartitionName=gpubase_bygpu_b1 MaxTime=180\nPartitionName=gpubase_bygpu_b2",
        gres: "gpu:nvidia_h100_80gb_hbm3_1g.10gb:4 gpu:h100:4",
        policy: "if job.partition then return refuse('Do not specify a partition.') end
            job.partition = job.time_limit <= 180 and 'gpubase_bygpu_b1' or 'gpubase_bygpu_b2'",
        wrapper: "case \"$*\" in *--gres*) echo 'sbatch: error: use --gpus-per-node' >&2; exit 1;; esac",
        profile: "export CC_CLUSTER=fir",
        ..Site::default()
    }
    .stage();
    serves(
        &world,
        "--time 6h",
        &[
            "the site puts the job in gpubase_bygpu_b2",
            "--gpus-per-node=N",
        ],
        &["gpu:h100:1"],
    );
}

#[test]
#[ignore = "scripts/test --full"]
fn trillium_takes_jobs_only_from_scratch_and_its_nodes_cannot_write_to_the_home() {
    let world = Site {
        partitions: "PartitionName=compute",
        gres: "gpu:h100:4",
        policy: "if job.partition then return refuse('Do not specify a partition.') end\njob.partition = 'compute'",
        wrapper: "case \"$*\" in *--gres*|*--mem*) echo 'sbatch: error: not here' >&2; exit 1;; esac\n\
                  case $PWD in $SCRATCH*) ;; *) echo 'sbatch: error: submit from $SCRATCH' >&2; exit 1;; esac",
        profile: "export CC_CLUSTER=trillium SCRATCH=$WORK; unset WORK",
        ..Site::default()
    }
    .stage();
    for node in ["gpu01 root", "gpu02 root"] {
        world
            .cluster
            .on(node, "mount --bind -o ro ~alice ~alice")
            .ok();
    }
    serves(
        &world,
        "",
        &["this looks like Trillium", "no --mem"],
        &["work/alice/.llmjob/jobs"],
    );
    let env = http::engine_has(world.status()["url"].as_str().unwrap(), "env");
    assert_has(
        &env,
        &[&format!(" PWD={} ", world.path("cluster/home/alice"))],
    );
}

#[test]
#[ignore = "scripts/test --full"]
fn mila_runs_in_its_preemptible_default_with_a_warning() {
    let world = Site {
        partitions: "PartitionName=long Default=YES PriorityTier=1\nPartitionName=main\nPartitionName=unkillable PriorityTier=20",
        gres: "gpu:l40s:4",
        conf: "PreemptType=preempt/partition_prio\nPreemptMode=REQUEUE",
        ..Site::default()
    }
    .stage();
    serves(
        &world,
        "",
        &["a job in long can be preempted"],
        &["Partition=long "],
    );
}

#[test]
#[ignore = "scripts/test --full"]
fn bouchet_is_served_from_gpu_and_warns_of_its_rule_on_idle_jobs() {
    let world = Site {
        partitions: "PartitionName=gpu_devel MaxTime=360\nPartitionName=gpu\nPartitionName=scavenge PriorityTier=1 PreemptMode=REQUEUE",
        gres: "gpu:rtx_5000_ada:4",
        conf: "PreemptType=preempt/partition_prio\nPreemptMode=REQUEUE\nPartitionName=unused PreemptMode=OFF Nodes=\"\"",
        ..Site::default()
    }
    .stage();
    serves(
        &world,
        "",
        &["Yale Bouchet", "--idle gives them back"],
        &["Partition=gpu "],
    );
}

#[test]
#[ignore = "scripts/test --full"]
fn tacc_refuses_gres_mem_and_export_and_is_seldom_queried() {
    let world = Site {
        partitions: "PartitionName=gh-dev OverSubscribe=EXCLUSIVE MaxTime=120\nPartitionName=gh OverSubscribe=EXCLUSIVE",
        wrapper: "case \"$*\" in *--gres*|*--gpus*|*--mem*|*--export*) echo '--> FAILED'; exit 1;; *--partition*) ;; *) exit 1;; esac",
        profile: "export TACC_SYSTEM=vista",
        ..Site::default()
    }
    .stage();
    world.wrap("squeue", "echo >>$notes/queries; exec $real \"$@\"");
    serves(
        &world,
        "",
        &["no flag for GPUs", "no --mem", "no --export"],
        &["Partition=gh "],
    );
    assert!(world.notes("queries").len() <= 1);
}

#[test]
#[ignore = "scripts/test --full"]
fn sherlock_sizes_by_a_constraint_and_passes_over_the_slices_in_dev() {
    let world = Site {
        partitions: "PartitionName=dev\nPartitionName=owners AllowGroups=root\nPartitionName=gpu",
        gres: "gpu:4",
        features: "GPU_SKU:V100_PCIE,GPU_MEM:16GB GPU_SKU:H100_SXM5,GPU_MEM:80GB",
        ..Site::default()
    }
    .stage();
    world.serve_models(&super::forms::model_of(&world, 19));
    let job = world.cluster.on("login root", "scontrol -o show job").ok();
    assert_has(
        &job,
        &[
            "Partition=gpu ",
            "GPU_MEM:80GB",
            "NodeList=gpu02",
            "gres/gpu=1",
        ],
    );
}

#[test]
#[ignore = "scripts/test --full"]
fn alps_gives_whole_nodes_to_an_account() {
    let world = Site {
        partitions: "PartitionName=debug OverSubscribe=EXCLUSIVE MaxTime=30\nPartitionName=normal OverSubscribe=EXCLUSIVE Default=YES",
        gres: "gpu:4",
        policy: "NEEDS_ACCOUNT",
        ..Site::default()
    }
    .stage();
    serves(
        &world,
        "--for 1d",
        &["4 replicas", "--account=lab"],
        &["Partition=normal "],
    );
}

#[test]
#[ignore = "scripts/test --full"]
fn the_amd_hpc_fund_takes_no_gpu_flag_and_gets_an_engine_for_amd() {
    let world = Site {
        partitions: "PartitionName=devel Default=YES OverSubscribe=EXCLUSIVE MaxTime=30\nPartitionName=mi2104x OverSubscribe=EXCLUSIVE",
        ..Site::default()
    }
    .stage();
    serves(
        &world,
        "--time 2h",
        &["AMD HPC Fund", "no flag for GPUs"],
        &["Partition=mi2104x"],
    );
    world.llmjob("stop").ok();
    world.write("notes/m.gguf", weights::gguf(4096));
    let planned = world
        .llmjob(&format!(
            "serve {} --on cluster --dry-run",
            world.path("notes/m.gguf")
        ))
        .outcome();
    assert_has(&planned.stderr.to_lowercase(), &["rocm"]);
}

#[test]
#[ignore = "scripts/test --full"]
fn the_charge_is_slurms_own_for_each_form_of_billing() {
    let weights = "PartitionName=gpu Default=YES TRESBillingWeights=\"CPU=1.5,Mem=0.3G,GRES/gpu=4,GRES/gpu:a100=7,Node=2\"";
    for flags in ["CALCULATE_RUNNING", "MAX_TRES"] {
        let conf = format!(
            "AccountingStorageTRES=gres/gpu,gres/gpu:a100\nPriorityType=priority/multifactor\nPriorityFlags={flags}"
        );
        let world = Site {
            partitions: weights,
            gres: "gpu:a100:4",
            conf: conf.leak(),
            ..Site::default()
        }
        .stage();
        let charge = world.llmjob("gpus --on cluster --json").json()[0]["charge"].clone();
        serves(
            &world,
            "--mem 8G",
            &[],
            &[&format!("billing={},", charge.as_f64().unwrap())],
        );
    }
}
