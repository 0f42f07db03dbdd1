//! The example `tensor_parallel`, under each way of starting it.

use std::env;
use std::net::TcpListener;
use std::path::Path;
use std::process::Command;

use rankfold_tests::backend::claim_gpus;

use super::programs::{library_path_with, run_all};

/// The three jobs run side by side, and so must also keep apart.
#[test]
fn gpu_example_passes_alone_under_torchrun_and_under_mpirun() {
    let _alone = claim_gpus();
    // Both cargo and the bundle keep the examples beside the tests' folder.
    let example =
        env::current_exe().unwrap().ancestors().nth(2).unwrap().join("examples/tensor_parallel");
    assert!(example.is_file(), "{} has not been built", example.display());
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string();

    let mut torchrun = Command::new("torchrun");
    torchrun.args(["--no-python", "--nnodes", "1", "--nproc-per-node", "2"]);
    torchrun.args(["--master-addr", "127.0.0.1", "--master-port", &port]).arg(&example);
    let mut mpirun = Command::new("mpirun");
    mpirun
        .args(["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2"])
        .arg(&example);
    let mut jobs = [Command::new(&example), torchrun, mpirun];
    let libraries = library_path_with(Path::new("/usr/local/cuda/lib64"));
    jobs.iter_mut().for_each(|job| _ = job.env("LD_LIBRARY_PATH", &libraries));
    // With 0 ranks of its own to start, a process that overlooks its launcher fails.
    jobs[1..].iter_mut().for_each(|job| _ = job.arg("0"));
    run_all(jobs, &["rank 0 of 2: 3 replays match", "rank 1 of 2: 3 replays match"]);
}
