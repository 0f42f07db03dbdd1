//! The values that flags can take, and what they stand for.

use clap::ValueEnum;

use super::spread_over_gpus;
use rankfold::{
    Algorithm, Codec, Communicator, CommunicatorBuilder, Device, Fp8Scaling, Link, Op, Result,
};

/// Declares a flag's values, each for the variant of the same name.
macro_rules! choices {
    ($($choice:ident for $target:ident { $($value:ident),* })*) => {$(
        #[derive(Clone, Copy, PartialEq, ValueEnum)]
        pub(super) enum $choice {
            $($value),*
        }

        impl From<$choice> for $target {
            fn from(choice: $choice) -> Self {
                match choice {
                    $($choice::$value => Self::$value),*
                }
            }
        }
    )*};
}

choices! {
    AlgorithmChoice for Algorithm { Auto, OneShot, TwoShot, Pull, Ring, Tree }
    CodecChoice for Codec { Raw, Q8, Q6, Q4, Q3 }
    LinkChoice for Link { Peer, Host }
}

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum OpChoice {
    Sum,
    Avg,
    Product,
    Min,
    Max,
}

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Fp8Choice {
    Token,
    Group,
}

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum DeviceChoice {
    Auto,
    Cuda,
    Emulator,
}

/// The default settings, with the link forced if one is given.
pub(super) fn builder(link: Option<impl Into<Link>>) -> CommunicatorBuilder {
    link.into_iter().map(Into::into).fold(Communicator::builder(), CommunicatorBuilder::link)
}

impl From<OpChoice> for Op {
    fn from(choice: OpChoice) -> Self {
        match choice {
            OpChoice::Sum => Self::Sum,
            OpChoice::Avg => Self::Average,
            OpChoice::Product => Self::Product,
            OpChoice::Min => Self::Min,
            OpChoice::Max => Self::Max,
        }
    }
}

impl From<Fp8Choice> for Fp8Scaling {
    fn from(choice: Fp8Choice) -> Self {
        match choice {
            Fp8Choice::Token => Self::PerToken,
            Fp8Choice::Group => Self::PerGroup { column_major: false, power_of_two: false },
        }
    }
}

impl DeviceChoice {
    pub fn for_ranks(self, world: usize) -> Result<Vec<Device>> {
        let first = match self {
            Self::Auto => Device::auto()?,
            Self::Cuda => Device::cuda(0)?,
            Self::Emulator => Device::emulator(),
        };
        if first.is_emulated() {
            return Ok(vec![first; world]);
        }
        let fits = world <= Device::cuda_count()? * rankfold::internal::hardware_queues(&first);
        match self {
            Self::Auto if !fits => Self::Emulator.for_ranks(world),
            _ => spread_over_gpus(world),
        }
    }
}
