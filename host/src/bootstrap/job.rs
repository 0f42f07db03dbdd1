//! What a launcher tells a rank through its environment.

use std::{env, fs};

use super::machine::digest;
use crate::{Error, Result};

/// This process's place in a job of `torchrun`, `mpirun` or `srun`.
///
/// The first row that applies is used, so that the innermost launcher wins:
///
/// | Launcher | Rank, world size, local rank | The job is told from others by |
/// |---|---|---|
/// | `torchrun` | `RANK`, `WORLD_SIZE`, `LOCAL_RANK` | `MASTER_PORT`, run id and restart count |
/// | Open MPI | `OMPI_COMM_WORLD_{RANK,SIZE,LOCAL_RANK}` | `PMIX_NAMESPACE` or the job id |
/// | MPICH | `PMI_RANK`, `PMI_SIZE`, `MPI_LOCALRANKID` | the process of Hydra's proxy |
/// | `srun` | `SLURM_{PROCID,STEP_NUM_TASKS,LOCALID}` | job, step and restart count |
///
/// A script of your own can set the four variables in the row of `torchrun`. Whichever row applies,
/// processes are of different jobs if any job id of Slurm, PBS, LSF, `torchrun` or `mpirun`
/// differs.
///
/// ```no_run
/// use rankfold::{Communicator, Device, Job, Queue};
///
/// let job = Job::from_env()?;
/// let ordinal = job.local_rank() % Device::cuda_count()?; // a launcher may show each rank one GPU
/// let queue = Queue::new(&Device::cuda(ordinal)?)?;
/// let comm = Communicator::builder().join_job(&queue, &job)?;
/// # Ok::<(), rankfold::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Job {
    rank: usize,
    world: usize,
    local_rank: usize,
    is_one_machine: bool,
    name: [u8; 32],
}

impl Job {
    /// Reads the environment. The error names any variable that is missing or malformed.
    pub fn from_env() -> Result<Self> {
        let lookup = |name: &str| Some(env::var_os(name)?.to_string_lossy().into_owned());
        Self::parse(&lookup, rustix::process::geteuid().as_raw(), &hydra_proxy)
    }

    /// This process's rank in the job.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks in the job, on all of its machines.
    pub fn world_size(&self) -> usize {
        self.world
    }

    /// This process's place among the ranks of its machine, which usually picks its GPU.
    pub fn local_rank(&self) -> usize {
        self.local_rank
    }

    /// Whether the innermost launcher that tells has put the ranks on several machines.
    #[cfg_attr(
        not(any(test, feature = "c-interface")),
        expect(dead_code, reason = "only the C interface needs it")
    )]
    pub(crate) fn spans_machines(lookup: Lookup<'_>) -> bool {
        let number = |names| Variables(lookup).first(names)?.1.trim().parse::<usize>().ok();
        let tells = |launcher: &Launcher| {
            number(launcher.rank)?;
            let by_ranks = number(launcher.world).zip(number(launcher.local_world));
            by_ranks
                .map(|(world, here)| here < world)
                .or(number(launcher.machines).map(|count| count > 1))
        };
        [TORCHRUN, OPEN_MPI, HYDRA, SRUN].iter().find_map(tells).unwrap_or(false)
    }

    /// The job's name, which is the same on all its ranks.
    pub(super) fn name(&self) -> Result<[u8; 32]> {
        match self.is_one_machine {
            true => Ok(self.name),
            false => Err(Error::SeveralMachines { world_size: self.world }),
        }
    }

    pub(super) fn parse(lookup: Lookup<'_>, uid: u32, proxy: &dyn Fn() -> String) -> Result<Self> {
        let variables = Variables(lookup);
        let launcher = variables.launcher()?;
        let bad =
            |cause| Error::BadEnvironment { cause: format!("under {}, {cause}", launcher.name) };

        let needs = [launcher.rank, launcher.world, launcher.local_rank];
        let missing: Vec<_> = (needs.iter().chain(launcher.job))
            .filter(|names| variables.first(names).is_none())
            .map(|names| names.join(" or "))
            .collect();
        if !missing.is_empty() {
            return Err(bad(format!("these must be set too: {}", missing.join(", "))));
        }
        let number = |names, least: usize, most: usize| {
            let Some((name, text)) = variables.first(names) else { return Ok(least) };
            let number = text.trim().parse().ok().filter(|n| (least..=most).contains(n));
            number.ok_or_else(|| {
                bad(format!("{name} is {text:?}, but must be a number from {least} to {most}"))
            })
        };
        let world = number(launcher.world, 1, i32::MAX as usize)?;
        let rank = number(launcher.rank, 0, world - 1)?;
        let local_world = match variables.first(launcher.local_world) {
            Some(_) => number(launcher.local_world, 1, world)?,
            None => world,
        };
        let local_rank = number(launcher.local_rank, 0, local_world - 1)?;
        let is_one_machine = local_world == world && number(launcher.machines, 1, world)? == 1;

        let names = launcher.job.iter().copied().flatten().chain(launcher.job_details);
        let mut fields = vec![launcher.name.to_owned(), uid.to_string()];
        fields.extend(names.map(|name| variables.get(name).unwrap_or_default()));
        fields.extend(
            JOB_IDS
                .iter()
                .filter_map(|&names| Some(format!("{}={}", names[0], variables.first(names)?.1))),
        );
        if launcher.job.is_empty() || variables.get("MPI_LOCALRANKID").is_some() {
            fields.push(proxy());
        }
        let name = digest(&fields.iter().map(String::as_bytes).collect::<Vec<_>>());
        Ok(Self { rank, world, local_rank, is_one_machine, name })
    }
}

type Lookup<'a> = &'a dyn Fn(&str) -> Option<String>;

/// Variables that say the same, the best first.
type Names = &'static [&'static str];

struct Launcher {
    name: &'static str,
    rank: Names,
    world: Names,
    local_rank: Names,
    local_world: Names,
    machines: Names,
    /// What a job's name needs. Without any, the launcher's process names the job.
    job: &'static [Names],
    /// What else goes into the name, where it is set.
    job_details: Names,
}

/// A job's script often derives one launcher's variables from another's, with a fixed port.
const JOB_IDS: [Names; 8] = [
    &["SLURM_JOB_ID", "SLURM_JOBID"],
    &["SLURM_RESTART_COUNT"],
    &["PBS_JOBID"],
    &["LSB_JOBID"],
    &["LSB_JOBINDEX"],
    &["TORCHELASTIC_RUN_ID"],
    &["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"],
    // Before Open MPI 5, only 16 bits of a job id differ between runs. This key is random.
    &["OMPI_MCA_orte_precondition_transports"],
];

const TORCHRUN: Launcher = Launcher {
    name: "torchrun",
    rank: &["RANK"],
    world: &["WORLD_SIZE"],
    local_rank: &["LOCAL_RANK"],
    local_world: &["LOCAL_WORLD_SIZE"],
    machines: &[],
    job: &[&["MASTER_PORT"]],
    job_details: &["MASTER_ADDR", "TORCHELASTIC_RESTART_COUNT"],
};

const OPEN_MPI: Launcher = Launcher {
    name: "Open MPI's mpirun",
    rank: &["OMPI_COMM_WORLD_RANK"],
    world: &["OMPI_COMM_WORLD_SIZE"],
    local_rank: &["OMPI_COMM_WORLD_LOCAL_RANK"],
    local_world: &["OMPI_COMM_WORLD_LOCAL_SIZE"],
    machines: &[],
    job: &[&["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"]],
    job_details: &[],
};

const HYDRA: Launcher = Launcher {
    name: "MPICH's mpirun",
    rank: &["PMI_RANK"],
    world: &["PMI_SIZE"],
    local_rank: &["MPI_LOCALRANKID"],
    local_world: &["MPI_LOCALNRANKS"],
    machines: &[],
    job: &[],
    job_details: &[],
};

const SRUN: Launcher = Launcher {
    name: "srun",
    rank: &["SLURM_PROCID"],
    world: &["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"],
    local_rank: &["SLURM_LOCALID"],
    local_world: &[],
    machines: &["SLURM_STEP_NUM_NODES", "SLURM_NNODES"],
    // A batch script has a rank and a number of tasks too, but no step.
    job: &[&["SLURM_JOB_ID", "SLURM_JOBID"], &["SLURM_STEP_ID", "SLURM_STEPID"]],
    job_details: &[],
};

struct Variables<'a>(Lookup<'a>);

impl Variables<'_> {
    fn get(&self, name: &str) -> Option<String> {
        self.0(name).filter(|value| !value.is_empty())
    }

    fn first(&self, names: Names) -> Option<(&'static str, String)> {
        names.iter().find_map(|&name| Some((name, self.get(name)?)))
    }

    fn launcher(&self) -> Result<&'static Launcher> {
        let has = |name| self.get(name).is_some();
        // A cluster may set `RANK` alone to number its machines, and srun may set `PMI_RANK`.
        if has("TORCHELASTIC_RUN_ID") || has("RANK") && has("LOCAL_RANK") {
            Ok(&TORCHRUN)
        } else if has("OMPI_COMM_WORLD_RANK") {
            Ok(&OPEN_MPI)
        } else if has("MPI_LOCALRANKID") {
            Ok(&HYDRA)
        } else if has("SLURM_PROCID") {
            Ok(&SRUN)
        } else if has("PMI_RANK") {
            Ok(&HYDRA)
        } else if has("RANK") {
            Ok(&TORCHRUN)
        } else {
            let cause = "none of RANK, OMPI_COMM_WORLD_RANK, PMI_RANK and SLURM_PROCID is set: \
                         start the program with torchrun, mpirun or srun";
            Err(Error::BadEnvironment { cause: cause.into() })
        }
    }
}

/// Hydra puts no job id in the environment, but one proxy starts all of a job's ranks on a machine,
/// perhaps through a script each. Where no proxy is seen, the parent stands in.
fn hydra_proxy() -> String {
    let parent = rustix::process::getppid().map_or(0, |pid| pid.as_raw_nonzero().get());
    let ancestors = std::iter::successors(Process::read(parent), |p| Process::read(p.parent));
    match ancestors.take(32).find(|process| process.name.contains("pmi_proxy")) {
        Some(Process { pid, start, .. }) => format!("{pid} {start}"),
        None => parent.to_string(),
    }
}

struct Process {
    pid: i32,
    name: String,
    parent: i32,
    start: u64,
}

impl Process {
    fn read(pid: i32) -> Option<Self> {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        let (name, rest) = stat.split_once('(')?.1.rsplit_once(')')?;
        let field = |number: usize| rest.split_whitespace().nth(number - 3); // as proc(5) counts
        let (parent, start) = (field(4)?.parse().ok()?, field(22)?.parse().ok()?);
        Some(Self { pid, name: name.into(), parent, start })
    }
}
