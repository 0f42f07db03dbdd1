//! Everything that can go wrong, by cause.

use std::time::Duration;

/// The result of a rankfold call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
///
/// An error about a call's arguments is found before anything is enqueued, and leaves every object
/// as it was.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A buffer is longer or shorter than the call needs.
    #[error("`{argument}` has {actual} elements, but {expected} are needed")]
    #[non_exhaustive]
    Length {
        /// The argument's name.
        argument: &'static str,
        /// The elements that it must have.
        expected: usize,
        /// The elements that it has.
        actual: usize,
    },

    /// Two arguments share memory that the call writes, and are not one buffer in place.
    #[error(
        "`{first}` and `{second}` overlap, but must lie apart unless the call works exactly in place"
    )]
    #[non_exhaustive]
    Overlap {
        /// The name of one.
        first: &'static str,
        /// The name of the other.
        second: &'static str,
    },

    /// An argument is on another GPU than the call.
    #[error("`{argument}` is on {actual}, but the call runs on {expected}")]
    #[non_exhaustive]
    WrongDevice {
        /// The argument's name.
        argument: &'static str,
        /// The call's GPU.
        expected: String,
        /// Where the argument is.
        actual: String,
    },

    /// An argument belongs to another queue than the call.
    #[error("`{argument}` belongs to another queue than the one that the call runs on")]
    #[non_exhaustive]
    WrongQueue {
        /// The argument's name.
        argument: &'static str,
    },

    /// An argument or a setting is outside its range.
    #[error("`{argument}` is {actual}, but must be {expected}")]
    #[non_exhaustive]
    Invalid {
        /// Its name.
        argument: &'static str,
        /// What is allowed.
        expected: String,
        /// What was given.
        actual: String,
    },

    /// A row of the fused norm does not fit the workspace.
    #[error("a row of {row_bytes} bytes needs a workspace of {needed_bytes} bytes or more")]
    #[non_exhaustive]
    WorkspaceTooSmall {
        /// The row's size.
        row_bytes: usize,
        /// A [size](crate::CommunicatorBuilder::workspace_bytes) that is enough.
        needed_bytes: usize,
    },

    /// The queue is between the halves of a split all-reduce, or in a reset.
    #[error("cannot {action} between the two halves of a split all-reduce, or during a reset")]
    #[non_exhaustive]
    ExchangeOpen {
        /// What was refused.
        action: &'static str,
    },

    /// The barrier that was given with a [`Mapping`](crate::Mapping) failed.
    #[error("the caller's barrier failed: {cause}")]
    #[non_exhaustive]
    Barrier {
        /// Its error.
        cause: String,
    },

    /// A group has no ranks, or over 64 on one machine.
    #[error("a communicator has 1 to 64 ranks, but {world_size} were asked for")]
    #[non_exhaustive]
    WorldSize {
        /// The number that was asked for.
        world_size: usize,
    },

    /// More ranks share a GPU than it can run at once.
    #[error("{ranks} ranks share {device}, which can run {limit} at once: {remedy}")]
    #[non_exhaustive]
    TooManyRanks {
        /// The GPU's name.
        device: String,
        /// The ranks on it.
        ranks: usize,
        /// The most that it can run.
        limit: usize,
        /// What would help.
        remedy: String,
    },

    /// A real GPU was asked for, but the feature `cuda` is off.
    #[error("this build of rankfold has no GPU support: enable its feature `cuda`")]
    #[non_exhaustive]
    BuiltWithoutCuda,

    /// The driver shows no GPU.
    #[error("no GPU is visible: {reason}")]
    #[non_exhaustive]
    NoGpu {
        /// Why not.
        reason: String,
    },

    /// The driver is from before CUDA 12.2.
    #[error(
        "the driver supports CUDA {}.{}, but rankfold needs 12.2 (driver 535) or newer",
        version / 1000, version % 1000 / 10
    )]
    #[non_exhaustive]
    DriverTooOld {
        /// Its CUDA version, as 1000 × major + 10 × minor.
        version: u32,
    },

    /// There is no PTX that the GPU can run.
    #[error("{device} is sm_{capability}, but these kernels need sm_{needed} or newer")]
    #[non_exhaustive]
    GpuTooOld {
        /// The GPU's name.
        device: String,
        /// Its generation: 75 for sm_75.
        capability: u32,
        /// The oldest that would do.
        needed: u32,
    },

    /// One GPU cannot map another's memory, as [`Link::Peer`](crate::Link::Peer) needs.
    #[error("{from} has no peer access to {to}")]
    #[non_exhaustive]
    NoPeerAccess {
        /// The GPU that would access the memory.
        from: String,
        /// The GPU that has it.
        to: String,
    },

    /// [Multicast](crate::CommunicatorBuilder::multicast) cannot be used. It is only ever the [cause
    /// of a fallback](crate::Communicator::fallback_cause).
    #[error("there is no multicast: {reason}")]
    #[non_exhaustive]
    NoMulticast {
        /// What is missing.
        reason: String,
    },

    /// The trial exchange at set-up lost or changed data.
    #[error(
        "a trial exchange from rank {peer} to rank {rank} failed: data between their GPUs is \
         lost or misdirected (check IOMMU, PCIe ACS and any mapping), or they share a GPU \
         that does not run both at once"
    )]
    #[non_exhaustive]
    BrokenLink {
        /// The receiver.
        rank: usize,
        /// The sender.
        peer: usize,
    },

    /// An allocation failed.
    #[error("{device} is out of memory: no room for {request}")]
    #[non_exhaustive]
    OutOfMemory {
        /// The GPU's name.
        device: String,
        /// What was asked for.
        request: String,
    },

    /// A collective gave up on a peer. It lasts until a [reset](crate::Communicator::reset).
    #[error(
        "rank {rank} waited {timeout:?} for rank {peer} and gave up: results since then are \
         invalid, and calls fail until every rank resets the communicator"
    )]
    #[non_exhaustive]
    Timeout {
        /// The rank that reports it.
        rank: usize,
        /// The rank that it waited for.
        peer: usize,
        /// How long it waited.
        timeout: Duration,
    },

    /// Two ranks made different calls. It lasts until a [reset](crate::Communicator::reset).
    #[error(
        "ranks {rank} and {peer} made different calls{}: results since then are invalid, and calls \
         fail until every rank resets the communicator",
        difference.map_or(String::new(), |what| format!(", which differ in {what}"))
    )]
    #[non_exhaustive]
    Mismatch {
        /// The rank that reports it.
        rank: usize,
        /// The rank whose call differed.
        peer: usize,
        /// The first thing that differed, unless that rank is on another machine.
        difference: Option<&'static str>,
    },

    /// An [`AbortHandle`](crate::AbortHandle) was used. It lasts until a reset.
    #[error(
        "rank {rank} was aborted: results since then are invalid, and calls fail until every rank \
         resets the communicator"
    )]
    #[non_exhaustive]
    Aborted {
        /// The rank that was aborted.
        rank: usize,
    },

    /// NCCL failed or took too long, or a rank on another machine gave up.
    #[error(
        "rank {rank} lost another machine, because {cause}: results since then are invalid, so drop \
         the communicator and join again"
    )]
    #[non_exhaustive]
    OtherMachine {
        /// The rank that reports it.
        rank: usize,
        /// Which of those.
        cause: String,
    },

    /// The ranks are on several machines, and NCCL cannot be used.
    #[error(
        "ranks on several machines need NCCL 2.27 or newer (the package libnccl2, or nvidia-nccl-cu12 \
         or -cu13 with `nccl_library` set to its libnccl.so.2), but {reason}"
    )]
    #[non_exhaustive]
    NoNccl {
        /// Why not.
        reason: String,
    },

    /// Another rank failed in its own set-up.
    #[error("rank {peer} could not set up its part of the group: {cause}")]
    #[non_exhaustive]
    PeerFailed {
        /// That rank.
        peer: usize,
        /// The start of its error.
        cause: String,
    },

    /// The all-gather of [`join_through`](crate::CommunicatorBuilder::join_through) failed.
    #[error("the caller's all-gather failed: {cause}")]
    #[non_exhaustive]
    AllGather {
        /// Its error, or what is wrong with its result.
        cause: String,
    },

    /// An earlier [expansion](crate::train::Selector::expand) got indices that it cannot use.
    #[error("a sparse buffer's indices {cause}: what was expanded from them is invalid")]
    #[non_exhaustive]
    BadIndices {
        /// What is wrong with them.
        cause: &'static str,
    },

    /// An earlier norm's [map of experts](crate::RmsNorm::experts) has an index out of range.
    #[error(
        "entry {entry} of the expert map is neither -1 nor a row of the input: its token's results are NaN"
    )]
    #[non_exhaustive]
    BadExpertIndex {
        /// Where one such index lies in the map.
        entry: usize,
    },

    /// The first use of the norm's fusions came at a time when their kernels cannot be
    /// [loaded](crate::Queue::load_fusions).
    #[error(
        "cannot load the kernels of the norm's fusions {cause}: call `load_fusions` for each rank at set-up"
    )]
    #[non_exhaustive]
    FusionsNotLoaded {
        /// What stood in the way.
        cause: &'static str,
    },

    /// Saved state is damaged, or is for other tensors or of another rank.
    #[error("cannot restore the saved state: {cause}")]
    #[non_exhaustive]
    BadState {
        /// What is wrong with it.
        cause: String,
    },

    /// A [`Tuning`](crate::Tuning) cannot be read.
    #[error("cannot use the tuning table: {cause}")]
    #[non_exhaustive]
    BadTuning {
        /// What is wrong with it.
        cause: String,
    },

    /// Two ranks over a mapping were given different tuning tables, or limits on blocks.
    #[error(
        "ranks {rank} and {peer} have different tuning tables or `max_blocks`, but all need the same"
    )]
    #[non_exhaustive]
    TuningsDiffer {
        /// The rank that reports it.
        rank: usize,
        /// A rank with another table.
        peer: usize,
    },

    /// A rank did not take part in a reset.
    #[error("rank {rank} waited {timeout:?} for rank {peer} to join a reset, so nothing was reset")]
    #[non_exhaustive]
    ResetTimeout {
        /// The rank that reports it.
        rank: usize,
        /// The rank that it waited for.
        peer: usize,
        /// How long it waited.
        timeout: Duration,
    },

    /// The call cannot be part of the graph that is being captured.
    #[error("cannot {action} while the queue is being captured into a graph")]
    #[non_exhaustive]
    Capturing {
        /// What was refused.
        action: &'static str,
    },

    /// A call of the CUDA driver, of NCCL or of the system failed.
    #[error("{call} failed: {cause}")]
    #[non_exhaustive]
    Driver {
        /// Its name.
        call: &'static str,
        /// Its error.
        cause: String,
    },

    /// A kernel failed one of the emulator's checks.
    #[error(transparent)]
    #[non_exhaustive]
    Emulator {
        /// The check, and the seed that repeats it.
        #[from]
        fault: rankfold_emulator::Fault,
    },

    /// The bytes of an [`Id`](crate::Id) are not those of one.
    #[error("the id {cause}")]
    #[non_exhaustive]
    BadId {
        /// What is wrong with them.
        cause: &'static str,
    },

    /// A launcher's variable is missing or malformed: see [`Job`](crate::Job).
    #[error("cannot tell this process's rank from its environment: {cause}")]
    #[non_exhaustive]
    BadEnvironment {
        /// Which one.
        cause: String,
    },

    /// A [`Job`](crate::Job) spans several machines, and so cannot be joined by itself.
    #[error(
        "this job's {world_size} ranks are on several machines, so they must join through the caller's \
         own all-gather (`CommunicatorBuilder::join_through`, with the feature `nccl`)"
    )]
    #[non_exhaustive]
    SeveralMachines {
        /// Its ranks on all of them.
        world_size: usize,
    },

    /// Two ranks that join differ in their version, world size or settings.
    #[error("ranks differ in {setting}: rank {rank} has {value}, but rank {peer} has {peer_value}")]
    #[non_exhaustive]
    RanksDiffer {
        /// What differs.
        setting: String,
        /// One rank.
        rank: usize,
        /// What that has.
        value: String,
        /// The other rank.
        peer: usize,
        /// What that has.
        peer_value: String,
    },

    /// Two processes or threads joined as the same rank.
    #[error("rank {rank} joined twice: each process or thread needs a rank of its own")]
    #[non_exhaustive]
    DuplicateRank {
        /// That rank.
        rank: usize,
    },

    /// A rank that joined is not one of this machine's.
    #[error("rank {rank} is out of range: the ranks of this machine are {expected:?}")]
    #[non_exhaustive]
    RankOutOfRange {
        /// That rank.
        rank: usize,
        /// The ranks of this machine.
        expected: std::ops::Range<usize>,
    },

    /// Some ranks did not join in time.
    #[error("{} did not come within {timeout:?}{advice}", name_ranks(ranks))]
    #[non_exhaustive]
    RanksAbsent {
        /// Those ranks.
        ranks: Vec<usize>,
        /// How long they were waited for.
        timeout: Duration,
        /// The end of the message, which may be empty.
        advice: &'static str,
    },

    /// A rank left during a join or a reset, or before a collective that needed it.
    #[error("rank {rank} has left the group: it failed, was dropped, or its process ended")]
    #[non_exhaustive]
    RankLost {
        /// That rank.
        rank: usize,
    },

    /// A socket or system call failed during a join.
    #[error("cannot reach the other ranks: {cause}")]
    #[non_exhaustive]
    Join {
        /// The call and its error.
        cause: String,
    },
}

/// The classes of [`Error`] that a caller acts on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument is wrong, or the call is not allowed now. Correct it: the group is still usable.
    Argument,
    /// A rank was late, left, made another call or was aborted. Reset the group, or make a new one.
    Peer,
    /// The group could not be made with these machines, settings or ranks.
    Setup,
    /// The driver, NCCL, the system or the emulator failed, or memory ran out.
    Driver,
}

impl Error {
    /// Its class.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Length { .. }
            | Self::Overlap { .. }
            | Self::WrongDevice { .. }
            | Self::WrongQueue { .. }
            | Self::Invalid { .. }
            | Self::WorkspaceTooSmall { .. }
            | Self::ExchangeOpen { .. }
            | Self::Capturing { .. }
            | Self::WorldSize { .. }
            | Self::BadIndices { .. }
            | Self::BadExpertIndex { .. }
            | Self::FusionsNotLoaded { .. }
            | Self::BadState { .. }
            | Self::BadTuning { .. }
            | Self::BadId { .. } => ErrorKind::Argument,
            Self::Timeout { .. }
            | Self::Mismatch { .. }
            | Self::Aborted { .. }
            | Self::OtherMachine { .. }
            | Self::ResetTimeout { .. }
            | Self::RankLost { .. } => ErrorKind::Peer,
            Self::Barrier { .. }
            | Self::TooManyRanks { .. }
            | Self::BuiltWithoutCuda
            | Self::NoGpu { .. }
            | Self::DriverTooOld { .. }
            | Self::GpuTooOld { .. }
            | Self::NoPeerAccess { .. }
            | Self::NoMulticast { .. }
            | Self::BrokenLink { .. }
            | Self::NoNccl { .. }
            | Self::PeerFailed { .. }
            | Self::AllGather { .. }
            | Self::TuningsDiffer { .. }
            | Self::BadEnvironment { .. }
            | Self::SeveralMachines { .. }
            | Self::RanksDiffer { .. }
            | Self::DuplicateRank { .. }
            | Self::RankOutOfRange { .. }
            | Self::RanksAbsent { .. }
            | Self::Join { .. } => ErrorKind::Setup,
            Self::OutOfMemory { .. } | Self::Driver { .. } | Self::Emulator { .. } => {
                ErrorKind::Driver
            }
        }
    }

    pub(crate) fn invalid(
        argument: &'static str,
        actual: impl ToString,
        expected: impl ToString,
    ) -> Self {
        Self::Invalid { argument, expected: expected.to_string(), actual: actual.to_string() }
    }
}

fn name_ranks(ranks: &[usize]) -> String {
    let numbers: Vec<_> = ranks.iter().map(usize::to_string).collect();
    format!("{} {}", if ranks.len() == 1 { "rank" } else { "ranks" }, numbers.join(", "))
}
