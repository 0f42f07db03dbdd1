//! The flags of the commands that time or describe the machine.

use std::path::PathBuf;

use clap::{Args, ValueEnum};

use super::choices::LinkChoice;
use rankfold::{Result, Tuning};

#[derive(Args)]
pub(super) struct BenchOptions {
    /// For the processes that the benchmark starts
    #[arg(long, hide = true)]
    pub as_rank: Option<usize>,
    /// Also write the figures as CSV files into this folder
    #[arg(long, value_name = "DIR")]
    pub csv: Option<PathBuf>,
    /// Force the link; otherwise it is `peer` where that works, and the codecs are timed on both
    #[arg(long, value_enum)]
    pub link: Option<LinkChoice>,
    /// Run only these parts
    #[arg(long, value_enum, value_delimiter = ',', value_name = "PART")]
    pub only: Vec<BenchPart>,
    #[command(flatten)]
    pub tuning: TuningOption,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub(super) enum BenchPart {
    /// Loading, and a call's cost on the host
    Host,
    /// The exact all-reduce, plain and with the norm
    Allreduce,
    /// Ring, tree, all-gather, reduce-scatter, broadcast and barrier
    Collectives,
    /// Messages far beyond the workspace
    Large,
    /// The encoded all-reduce, and the host link's rate
    Links,
    /// Encoding and decoding on one GPU
    Codecs,
    /// Buckets, norms, optimizers and compression on one GPU
    Training,
    /// Joining eight processes
    Processes,
}

#[derive(Args)]
pub(super) struct TuneOptions {
    /// Gets the table
    #[arg(long, value_name = "TABLE.json", default_value = "rankfold-tuning.json")]
    pub out: PathBuf,
    /// The sizes of group to measure
    #[arg(long, value_delimiter = ',', default_value = "2,4,8", value_parser = clap::value_parser!(u8).range(1..=64))]
    pub ranks: Vec<u8>,
    /// Force the link; otherwise it is `peer` where that works
    #[arg(long, value_enum)]
    pub link: Option<LinkChoice>,
}

#[derive(Args)]
pub(super) struct TuningOption {
    /// A table from `rankfold tune`, for `auto` to pick from
    #[arg(long, value_name = "TABLE.json")]
    pub tuning: Option<PathBuf>,
}

impl TuningOption {
    pub fn load(&self) -> Result<Tuning> {
        self.tuning.as_ref().map_or_else(|| Ok(Tuning::default()), Tuning::load)
    }
}
