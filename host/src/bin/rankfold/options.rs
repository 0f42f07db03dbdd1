//! The flags of the commands that time or describe the machine.

use std::path::PathBuf;

use clap::{Args, ValueEnum};

use super::choices::LinkChoice;
use rankfold::{Result, Tuning};

const ALGOS: [&str; 12] = [
    "auto",
    "nccl",
    "zero_copy",
    "oneshot",
    "twoshot",
    "raw",
    "pull",
    "split",
    "ring",
    "tree",
    "unfused",
    "unsharded",
];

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
    /// Put the workspaces behind a multicast address, where the machine can
    #[arg(long)]
    pub multicast: bool,
    /// Time NCCL too: the library at PATH, or else the installed one
    #[arg(long, value_name = "PATH")]
    pub nccl: Option<Option<PathBuf>>,
    /// Give ranks that share a GPU a partition each, and so the plans of separate GPUs
    #[arg(long)]
    pub partitions: bool,
    /// Run only these parts
    #[arg(long, value_enum, value_delimiter = ',', value_name = "PART")]
    pub only: Vec<BenchPart>,
    /// Time only these in the tables of collectives and of fusions
    #[arg(long, value_delimiter = ',', value_name = "ALGO", value_parser = ALGOS)]
    pub algos: Vec<String>,
    /// The sizes of group in the tables of collectives and of the decoder
    #[arg(long, value_delimiter = ',', default_value = "2,4,8", value_parser = world_size)]
    pub ranks: Vec<u8>,
    /// The sizes of message in the tables of collectives
    #[arg(long, value_delimiter = ',', default_value = "1,8,32,128,512,2048", value_parser = clap::value_parser!(u16).range(1..=2048))]
    pub tokens: Vec<u16>,
    #[command(flatten)]
    pub tuning: TuningOption,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub(super) enum BenchPart {
    /// Loading, and a call's cost on the host
    Host,
    /// The exact all-reduce, plain and with the norm
    Allreduce,
    /// Ring, tree, integers, the other collectives, and sends
    Collectives,
    /// The norm with FP8 output, MoE finalize, a first norm or a sharded residual
    Fusions,
    /// A decoder layer with cuBLAS's GEMMs
    Decoder,
    /// Gradient buckets beside a GEMM
    Overlap,
    /// A matrix-vector product with the all-reduce inside it
    Matvec,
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
    /// Force the link; otherwise it is `peer` where that works, and `host` too on PCIe
    #[arg(long, value_enum)]
    pub link: Option<LinkChoice>,
}

#[derive(Args)]
pub(super) struct TuningOption {
    /// A table from `rankfold tune`, for `auto` to pick from
    #[arg(long, value_name = "TABLE.json")]
    pub tuning: Option<PathBuf>,
}

/// The parts of a row must be equal, and the benchmark has inputs for eight ranks.
fn world_size(text: &str) -> Result<u8, &'static str> {
    text.parse().ok().filter(|world| [2, 4, 8].contains(world)).ok_or("it must be 2, 4 or 8")
}

impl TuningOption {
    pub fn load(&self) -> Result<Tuning> {
        self.tuning.as_ref().map_or_else(|| Ok(Tuning::default()), Tuning::load)
    }
}
