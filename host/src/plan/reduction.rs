//! What a reduction computes, and how.

use std::fmt;

use rankfold_kernels::codec::{Format, Width};
use rankfold_kernels::float::FloatType;
use rankfold_kernels::protocol::device_comm::MAX_WORLD;
use rankfold_kernels::reduce_op::ReduceOp;

use super::Protocol;
use crate::{Codec, Error, Result};

/// How the ranks' values are combined: in rank order, in `f32`, and with one rounding to the
/// element type, to nearest with ties to even. Subnormals and signed zeros are kept; a NaN's
/// payload is not. `f64` is folded in `f64`, FP8 results saturate, and integers wrap. It prints as its name in lower case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Op {
    /// Addition.
    Sum,
    /// The sum, divided by the number of ranks before it is rounded. For integers, that is the wrapped
    /// sum and the quotient goes toward zero.
    Average,
    /// Multiplication.
    Product,
    /// The smallest value. NaN if any is NaN, and -0 is below +0. Neither holds between
    /// [several machines](crate::CommunicatorBuilder::join_through).
    Min,
    /// The largest value, in the same order.
    Max,
}

/// How an all-reduce moves its data. It prints as its name in lower case.
///
/// Ring and tree round more than once. All others give the bits that [`Op`] describes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Algorithm {
    /// Chosen from the message's size and the group by a [table](crate::Tuning), the same way on
    /// every rank. It is never ring or tree.
    #[default]
    Auto,
    /// Each rank sends its whole input to every peer. One hop, for small messages.
    OneShot,
    /// Each rank sums a share and sends that back. Two hops, with less than twice the message sent
    /// however many ranks there are.
    TwoShot,
    /// Ranks read each other's data. [Registered](crate::Communicator::registered_zeros) inputs are
    /// read where they lie, and others from their owner's workspace.
    Pull,
    /// Of `n` elements, those from `⌊c·n/W⌋` to the next such go round the `W` ranks from rank `c`
    /// on, and are rounded at every hop.
    Ring,
    /// Groups of consecutive ranks are folded and rounded, and then their results are. A group has
    /// `⌈√W⌉` ranks, unless [set](Reduction::grouped).
    Tree,
}

/// A 16-bit type for an all-reduce to run in. It prints as its name in lower case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Wire {
    /// For `f32` and `bf16`. Magnitudes from 65,520 up become infinite.
    F16,
    /// For `f32`.
    Bf16,
}

/// An [`Op`] with its options. A bare `Op` converts into one, which loses nothing.
///
/// ```
/// use rankfold::{Codec, Communicator, Device, Op};
///
/// let device = Device::auto()?;
/// let mut ranks = Communicator::for_devices(&[device.clone(), device])?;
/// let mut a = ranks[0].queue().upload(&[1.0f32; 4096])?;
/// let mut b = ranks[1].queue().upload(&[3.0f32; 4096])?;
/// ranks[0].all_reduce_in_place(&mut a, Op::Average.encoded(Codec::Q4))?;
/// ranks[1].all_reduce_in_place(&mut b, Op::Average.encoded(Codec::Q4))?;
/// assert_eq!(a.to_vec()?, [2.0; 4096]);
/// # Ok::<(), rankfold::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Reduction {
    pub(crate) op: Op,
    pub(crate) algorithm: Algorithm,
    codec: Option<Codec>,
    wire: Option<Wire>,
    pub(super) group_size: Option<usize>,
}

impl Op {
    /// This operator, with [`Reduction::using`].
    pub const fn using(self, algorithm: Algorithm) -> Reduction {
        Reduction { op: self, algorithm, codec: None, wire: None, group_size: None }
    }

    /// This operator, with [`Reduction::encoded`].
    pub const fn encoded(self, codec: Codec) -> Reduction {
        self.using(Algorithm::Auto).encoded(codec)
    }

    /// This operator, with [`Reduction::narrowed`].
    pub const fn narrowed(self, wire: Wire) -> Reduction {
        self.using(Algorithm::Auto).narrowed(wire)
    }

    /// This operator, with [`Reduction::grouped`].
    pub const fn grouped(self, size: usize) -> Reduction {
        self.using(Algorithm::Tree).grouped(size)
    }

    pub(crate) fn on_device(self) -> ReduceOp {
        match self {
            Self::Sum => ReduceOp::Sum,
            Self::Average => ReduceOp::Average,
            Self::Product => ReduceOp::Product,
            Self::Min => ReduceOp::Min,
            Self::Max => ReduceOp::Max,
        }
    }
}

impl Reduction {
    /// Sets the algorithm.
    pub const fn using(self, algorithm: Algorithm) -> Self {
        Self { algorithm, ..self }
    }

    /// Sets the algorithm to [`Algorithm::Tree`], with groups of `size` ranks, from 1 to 64. The
    /// last group may be smaller.
    pub const fn grouped(self, size: usize) -> Self {
        Self { algorithm: Algorithm::Tree, group_size: Some(size), ..self }
    }

    /// Sends the data in a codec, by a two-shot that announces it with flags.
    ///
    /// Every input is encoded and decoded, a rank's own too, and so is their `f32` sum or average.
    /// All ranks still get the same bits. A lossy codec serves only those two operators.
    /// [`Codec::Raw`] serves all and is exact.
    pub const fn encoded(self, codec: Codec) -> Self {
        Self { codec: Some(codec), ..self }
    }

    /// Rounds the input to a 16-bit type, runs the two-shot in that type with any codec, and
    /// converts the result back. Only for the sum and the average. With the data's own type it
    /// changes nothing.
    pub const fn narrowed(self, wire: Wire) -> Self {
        Self { wire: Some(wire), ..self }
    }

    /// Checks the options for a call on the general kernels, which `calls` names. It gives the
    /// algorithm.
    pub(crate) fn general_algorithm(self, calls: impl Fn() -> String) -> Result<Algorithm> {
        match (self.codec.filter(|&codec| codec != Codec::Raw), self.wire, self.algorithm) {
            (Some(codec), ..) => {
                Err(Error::invalid("codec", codec, format!("raw or unset for {}", calls())))
            }
            (_, Some(wire), _) => {
                Err(Error::invalid("wire", wire, format!("unset for {}", calls())))
            }
            (.., algorithm @ (Algorithm::Ring | Algorithm::Tree)) => Err(Error::invalid(
                "algorithm",
                algorithm,
                format!("auto, one-shot, two-shot or pull for {}", calls()),
            )),
            (.., algorithm) => Ok(algorithm),
        }
    }

    /// Whether every choice is left to the tuning table.
    pub(crate) fn is_auto(self, dtype: FloatType) -> bool {
        self.algorithm == Algorithm::Auto && matches!(self.protocol(dtype), Ok(None))
    }

    /// Checks the options, and gives the protocol that a codec or a wire type calls for, if any.
    #[inline]
    pub(super) fn protocol(self, dtype: FloatType) -> Result<Option<Protocol>> {
        let Self { op, algorithm, codec, wire, group_size } = self;
        let wire = wire.filter(|wire| wire.dtype() != dtype);
        if codec.is_none() && wire.is_none() {
            return match group_size.filter(|_| algorithm == Algorithm::Tree) {
                None | Some(1..=MAX_WORLD) => Ok(None),
                Some(size) => Err(Error::invalid("group size", size, "from 1 to 64")),
            };
        }
        let codec = codec.unwrap_or(Codec::Raw);
        let option = || match wire {
            Some(wire) if codec == Codec::Raw => format!("the {wire} wire"),
            Some(wire) => format!("the codec {codec} on the {wire} wire"),
            None => format!("the codec {codec}"),
        };
        if !matches!(algorithm, Algorithm::Auto | Algorithm::TwoShot) {
            let expected = format!("two-shot or auto with {}", option());
            return Err(Error::invalid("algorithm", algorithm, expected));
        }
        if dtype == FloatType::F16 && wire.is_some() {
            return Err(Error::invalid("wire", Wire::Bf16, "f16 or unset for f16 data"));
        }
        let Some(width) = codec.width().or(wire.map(|_| Width::HALF)) else {
            return Ok(Some(Protocol::Push));
        };
        if !matches!(op, Op::Sum | Op::Average) {
            return Err(Error::invalid("op", op, format!("sum or average with {}", option())));
        }
        let format = Format { width, dtype: wire.map_or(dtype, Wire::dtype) };
        Ok(Some(Protocol::Coded(format)))
    }
}

impl Wire {
    pub(crate) fn dtype(self) -> FloatType {
        match self {
            Self::F16 => FloatType::F16,
            Self::Bf16 => FloatType::Bf16,
        }
    }
}

impl From<Op> for Reduction {
    fn from(op: Op) -> Self {
        op.using(Algorithm::Auto)
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl fmt::Display for Wire {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase().replace("shot", "-shot"))
    }
}
