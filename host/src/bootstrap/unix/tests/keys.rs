//! Ids, and the environments of launchers.

use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::{LONG, assert_all_say, credentials, each, hello, join};
use crate::bootstrap::machine::machine;
use crate::bootstrap::{Bootstrap, Id, Job, Key, UnixBootstrap};
use crate::{Error, Result};

// In each, the first three are the rank, the world size and the local rank.
const TORCHRUN: &str = "RANK=1 WORLD_SIZE=4 LOCAL_RANK=1 MASTER_PORT=29500 LOCAL_WORLD_SIZE=4 \
                        TORCHELASTIC_RUN_ID=none TORCHELASTIC_RESTART_COUNT=0";
const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=5 \
                        OMPI_COMM_WORLD_LOCAL_RANK=2 PMIX_NAMESPACE=prterun-a-7@1 \
                        OMPI_COMM_WORLD_LOCAL_SIZE=5";
const HYDRA: &str = "PMI_RANK=3 PMI_SIZE=6 MPI_LOCALRANKID=3 MPI_LOCALNRANKS=6";
const SRUN: &str = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=7 SLURM_LOCALID=0 SLURM_JOB_ID=12 \
                    SLURM_STEP_ID=0 SLURM_STEP_NUM_NODES=1";
const LAUNCHERS: &[&str] = &[TORCHRUN, OPEN_MPI, HYDRA, SRUN];

fn pairs(environment: &str) -> Vec<(&str, &str)> {
    environment.split(' ').filter_map(|pair| pair.split_once('=')).collect()
}

/// A later value of a variable replaces an earlier one.
fn job_as(environment: &str, uid: u32, proxy: &str) -> Result<Job> {
    let pairs = pairs(environment);
    let lookup = |name: &str| Some(pairs.iter().rfind(|pair| pair.0 == name)?.1.to_owned());
    Job::parse(&lookup, uid, &|| proxy.into())
}

fn job(environment: &str) -> Result<Job> {
    job_as(environment, 1000, "77")
}

fn placed(launcher: &str, [rank, world, local_rank]: [usize; 3]) -> Result<Job> {
    let [(a, _), (b, _), (c, _), ..] = pairs(launcher)[..] else { unreachable!() };
    let counts = "LOCAL_WORLD_SIZE= OMPI_COMM_WORLD_LOCAL_SIZE= MPI_LOCALNRANKS=";
    job(&format!("{launcher} {counts} {a}={rank} {b}={world} {c}={local_rank}"))
}

#[test]
fn the_innermost_launcher_says_whether_a_job_spans_machines() {
    let spans = |environment: &str| {
        let pairs = pairs(environment);
        Job::spans_machines(&|name| Some(pairs.iter().rfind(|pair| pair.0 == name)?.1.to_owned()))
    };
    assert!(!spans("") && !spans("RANK=1 WORLD_SIZE=4") && !spans("SLURM_NNODES=2"));
    let changes = [
        "LOCAL_WORLD_SIZE=2",
        "OMPI_COMM_WORLD_LOCAL_SIZE=4",
        "MPI_LOCALNRANKS=3",
        "SLURM_STEP_NUM_NODES=2",
    ];
    for (launcher, change) in LAUNCHERS.iter().zip(changes) {
        assert!(!spans(launcher), "{launcher}");
        assert!(spans(&format!("{launcher} {change}")), "{launcher}");
    }
    // srun starts one torchrun on each machine, and those may be jobs of their own.
    assert!(!spans(&format!("{SRUN} SLURM_STEP_NUM_NODES=2 {TORCHRUN}")));
    assert!(spans(&format!("{SRUN} SLURM_STEP_NUM_NODES=2 RANK=1 WORLD_SIZE=4")));
}

proptest! {
    #![proptest_config(crate::seeded(1024))]

    #[test]
    fn a_damaged_id_is_refused(secret: [u8; 32], at in 0..128usize, flip in 1..=255u8) {
        let id = Id::of(&secret, &[1; 16]);
        prop_assert_eq!(id.secret().unwrap(), secret);
        let mut bytes = id.to_bytes();
        bytes[at] ^= flip;
        let is_refused = matches!(join(&Id::from_bytes(bytes), 0, 2), Err(Error::BadId { .. }));
        prop_assert!(is_refused);
    }

    #[test]
    fn ranks_read_their_places_and_one_name(
        launcher in select(LAUNCHERS), world in 1..1000usize, rank: Index, local_rank: Index,
    ) {
        let place = [rank.index(world), world, local_rank.index(world)];
        let read = placed(launcher, place).unwrap();
        prop_assert_eq!([read.rank(), read.world_size(), read.local_rank()], place);
        prop_assert_eq!(read.name().unwrap(), job(launcher).unwrap().name().unwrap());
    }

    #[test]
    fn any_value_gives_a_sound_place_or_a_printable_error(
        launcher in select(LAUNCHERS),
        variable: Index,
        value in prop_oneof!["[-+]?[0-9]{0,2}", "[0-9]{0,30}", "[^ ]{0,8}"],
    ) {
        let name = variable.get(&pairs(launcher)).0;
        match job(&format!("{launcher} {name}={value}")) {
            Ok(read) => prop_assert!(read.rank().max(read.local_rank()) < read.world_size()),
            Err(error) => prop_assert!(!error.to_string().contains(char::is_control)),
        }
    }
}

#[test]
fn an_id_that_is_none_says_why() {
    let mut cut = Id::new().unwrap().to_bytes();
    cut[9..].fill(0);
    for (bytes, text) in [([0; 128], "all zeros"), ([2; 128], "NCCL"), (cut, "damaged")] {
        assert_all_say(vec![join(&Id::from_bytes(bytes), 0, 2)], text);
    }
}

#[test]
fn ids_differ_and_keep_their_secret() {
    let (a, b) = (Id::new().unwrap(), Id::new().unwrap());
    assert_ne!(credentials(&a).name, credentials(&b).name);
    assert_eq!(format!("{a:?}"), "Id { .. }");
    assert_eq!(machine().unwrap(), machine().unwrap());
}

#[test]
fn the_innermost_launcher_wins() {
    let place = |variables: &str| {
        let job = job(variables).unwrap();
        (job.rank(), job.world_size(), job.local_rank())
    };
    let slurm = format!("{SRUN} PMI_RANK=0 PMI_SIZE=7 RANK=0");
    assert_eq!(place(&slurm), place(SRUN));
    for inner in [TORCHRUN, OPEN_MPI, HYDRA] {
        assert_eq!(place(&format!("{slurm} {inner}")), place(inner));
    }
    assert_eq!(place(&format!("{OPEN_MPI} {TORCHRUN}")), place(TORCHRUN));
}

#[test]
fn a_bad_variable_is_named() {
    assert_all_say(vec![job("")], "none of RANK, OMPI_COMM_WORLD_RANK");
    assert_all_say(vec![job("RANK=0")], "WORLD_SIZE, LOCAL_RANK, MASTER_PORT");
    assert_all_say(vec![job(&format!("{SRUN} SLURM_STEP_ID="))], "SLURM_STEP_ID");
    assert_all_say(vec![job(&format!("{TORCHRUN} RANK=4"))], "RANK is \"4\", but must be");
    for launcher in LAUNCHERS {
        for (name, _) in &pairs(launcher)[..3] {
            let outcomes = ["", "x", "-1"].map(|bad| job(&format!("{launcher} {name}={bad}")));
            assert_all_say(outcomes.into(), name);
        }
    }
}

#[test]
fn any_job_id_tells_jobs_apart_whichever_variables_give_the_ranks() {
    for launcher in [TORCHRUN, OPEN_MPI, HYDRA, SRUN] {
        for id in ["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "LSB_JOBINDEX", "PMIX_NAMESPACE"] {
            let name = |value| job(&format!("{launcher} {id}={value}")).unwrap().name().unwrap();
            assert!(name(1) == name(1) && name(1) != name(2), "{id} under {launcher}");
        }
    }
    let under_hydra = |proxy| job_as(&format!("{TORCHRUN} MPI_LOCALRANKID=0"), 1000, proxy);
    assert_ne!(under_hydra("77").unwrap(), under_hydra("78").unwrap());
}

#[test]
fn jobs_restarts_and_users_have_different_names() {
    let changes = [
        (TORCHRUN, "MASTER_PORT=1 TORCHELASTIC_RUN_ID=a TORCHELASTIC_RESTART_COUNT=1"),
        (OPEN_MPI, "PMIX_NAMESPACE=b OMPI_MCA_orte_precondition_transports=c"),
        (SRUN, "SLURM_JOB_ID=13 SLURM_STEP_ID=1 SLURM_RESTART_COUNT=1"),
    ];
    let mut jobs = vec![job(HYDRA), job_as(HYDRA, 1000, "78")];
    for (launcher, changes) in changes {
        jobs.extend([job(launcher), job_as(launcher, 1001, "77")]);
        jobs.extend(changes.split(' ').map(|change| job(&format!("{launcher} {change}"))));
    }
    let names: Vec<_> = jobs.into_iter().map(|read| read.unwrap().name().unwrap()).collect();
    assert!((0..names.len()).all(|i| !names[..i].contains(&names[i])));
}

#[test]
fn a_launch_on_several_machines_is_read_but_cannot_join() {
    let spread = "LOCAL_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=3 MPI_LOCALNRANKS=4 \
                  SLURM_STEP_NUM_NODES=2";
    for launcher in LAUNCHERS {
        let job = job(&format!("{launcher} {spread}")).unwrap();
        let hello = hello(job.rank(), job.world_size());
        assert_all_say(vec![UnixBootstrap::join(Key::Job(&job), hello, LONG)], "join_through");
    }
}

#[test]
fn the_ranks_of_a_launch_join() {
    let run = credentials(&Id::new().unwrap()).name;
    each(0..4, |rank| {
        let job = job(&format!("{TORCHRUN} TORCHELASTIC_RUN_ID={run} RANK={rank}")).unwrap();
        let bootstrap = UnixBootstrap::join(Key::Job(&job), hello(rank, 4), LONG).unwrap();
        assert_eq!(bootstrap.all_gather(&[], None, LONG).unwrap().len(), 4);
    });
}
