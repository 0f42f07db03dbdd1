//! Random calls, and where their buffers lie.
//!
//! Each rank has one input arena, with a section for each type, and one output arena. Every call of
//! a batch has its own part of the output, with a gap after it.

use std::ops::Range;

use fastrand::Rng;

use super::Scale;
use rankfold::{Algorithm, Codec, Op, Reduction, Wire};

/// A view starts up to this many elements past a multiple of 16 bytes.
pub(super) const MAX_SKEW: usize = 7;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Type {
    F32,
    F16,
    Bf16,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Method {
    Exact(Algorithm),
    Encoded(Codec),
    Narrowed(Wire),
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Kind {
    AllReduce(Op, Method),
    Norm {
        hidden: usize,
        algorithm: Algorithm,
        is_split: bool,
        is_sharded: bool,
        /// Beside the output, with a scale for each row.
        gives_fp8: bool,
    },
    AllGather,
    ReduceScatter(Op),
    Broadcast {
        root: usize,
    },
    Reduce(Op, usize),
    /// With a factor of its own on each rank.
    Premultiplied,
    /// Of each element's bytes, as `u8`.
    ByteSum(Algorithm),
    AllToAll {
        is_uneven: bool,
    },
    Gather {
        root: usize,
    },
    Scatter {
        root: usize,
    },
    /// Each rank sends to the one that many places on, in a group.
    SendRecv {
        distance: usize,
    },
    Barrier,
}

#[derive(Clone, Debug)]
pub(super) struct Call {
    pub kind: Kind,
    pub dtype: Type,
    /// Of the larger buffer.
    pub len: usize,
    pub in_place: bool,
    /// The first element of its input in the type's section, before the skew.
    pub start: usize,
    /// The skew differs from rank to rank, unless this is 0.
    skew_seed: usize,
    /// Where its part of the output arena starts.
    pub output_bytes: usize,
    /// A rank that comes late, and by how many nanoseconds.
    pub late: Option<(usize, u64)>,
}

#[derive(Clone)]
pub(super) struct Batch {
    pub calls: Vec<Call>,
    pub output_bytes: usize,
    pub is_registered: bool,
}

impl Type {
    pub const ALL: [Self; 3] = [Self::F32, Self::F16, Self::Bf16];

    pub fn size(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }
}

impl Kind {
    /// Whether its `len` is an equal part for each rank.
    pub fn has_parts(self) -> bool {
        use Kind::*;
        matches!(
            self,
            AllGather | ReduceScatter(_) | AllToAll { .. } | Gather { .. } | Scatter { .. }
        )
    }

    /// Whether its data travels as messages, whose lengths only two ranks compare.
    pub fn has_messages(self) -> bool {
        matches!(self, Self::SendRecv { .. } | Self::AllToAll { is_uneven: true })
    }

    fn can_work_in_place(self) -> bool {
        !self.has_messages() && !matches!(self, Self::Gather { .. } | Self::Scatter { .. })
    }
}

impl Method {
    pub fn of(self, op: Op) -> Reduction {
        match self {
            Self::Exact(algorithm) => op.using(algorithm),
            Self::Encoded(codec) => op.encoded(codec),
            Self::Narrowed(wire) => op.narrowed(wire),
        }
    }
}

impl Batch {
    pub fn random(world: usize, scale: Scale, rng: &mut Rng) -> Self {
        let (is_registered, mut output_bytes) = (rng.bool(), 0);
        let mut call = |number| {
            let mut call = Call::random(world, scale.max_len, rng);
            // A planted fault changes one of the first two calls, and all ranks must see it at once.
            while number < 2 && call.kind.has_messages() {
                call = Call::random(world, scale.max_len, rng);
            }
            // Ranks must agree on whether a registered view is aligned.
            call.skew_seed *= usize::from(!is_registered || rng.bool());
            call.output_bytes = output_bytes;
            output_bytes = (call.codes(0).end + MAX_SKEW + 1).next_multiple_of(16);
            call
        };
        Self { calls: (0..scale.calls).map(&mut call).collect(), output_bytes, is_registered }
    }
}

impl Call {
    fn random(world: usize, max_len: usize, rng: &mut Rng) -> Self {
        use Algorithm::{Auto, OneShot, Pull, Ring, Tree, TwoShot};
        fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
            choices[rng.usize(..choices.len())]
        }
        let dtype = pick(rng, &Type::ALL);
        // Most calls are small, where ranks race most.
        let most = if rng.u8(..32) == 0 { max_len } else { max_len.min(1 << 14) };
        let bound = most >> rng.u32(..12);
        let mut len = rng.usize(..=bound) & if rng.bool() { !7 } else { !0 };
        let op =
            pick(rng, &[Op::Sum, Op::Sum, Op::Sum, Op::Average, Op::Product, Op::Min, Op::Max]);
        let adding = pick(rng, &[Op::Sum, Op::Average]);
        let kind = match rng.u8(..24) {
            0..6 => Kind::AllReduce(
                op,
                Method::Exact(pick(rng, &[Auto, OneShot, TwoShot, Pull, Ring, Tree])),
            ),
            6 => Kind::AllReduce(op, Method::Encoded(Codec::Raw)),
            // The codec on the CPU has no `f16` scales for a sum in `f32`.
            7 | 8 if dtype != Type::F16 => Kind::AllReduce(
                adding,
                Method::Encoded(pick(rng, &[Codec::Q8, Codec::Q6, Codec::Q4, Codec::Q3])),
            ),
            9 if dtype == Type::F32 => {
                Kind::AllReduce(adding, Method::Narrowed(pick(rng, &[Wire::F16, Wire::Bf16])))
            }
            7..12 => {
                let [is_split, is_sharded, gives_fp8] = [4, 3, 3].map(|odds| rng.u8(..odds) == 0);
                // A sharded norm has a row of every rank in the workspace.
                let longest = if is_sharded { 4096 / world } else { 8192 };
                let hidden = (len / rng.usize(1..=8)).clamp(1, longest);
                len -= len % hidden;
                let algorithms = [OneShot, TwoShot, Auto, Pull];
                let allowed = if is_sharded { 1..3 } else { is_split.into()..4 };
                Kind::Norm {
                    hidden,
                    algorithm: pick(rng, &algorithms[allowed]),
                    is_split,
                    is_sharded,
                    gives_fp8,
                }
            }
            12 => Kind::AllGather,
            13 => Kind::ReduceScatter(op),
            14 => Kind::Broadcast { root: rng.usize(..world) },
            15 => Kind::Reduce(op, rng.usize(..world)),
            16 => Kind::Premultiplied,
            17 => Kind::ByteSum(pick(rng, &[Auto, OneShot, TwoShot, Pull])),
            18 => Kind::AllToAll { is_uneven: rng.bool() },
            19 => Kind::Gather { root: rng.usize(..world) },
            20 => Kind::Scatter { root: rng.usize(..world) },
            21 | 22 => Kind::SendRecv { distance: rng.usize(..world) },
            _ => Kind::Barrier,
        };
        if kind.has_parts() {
            len -= len % world;
        }
        Self {
            kind,
            dtype,
            len: if matches!(kind, Kind::Barrier) { 0 } else { len },
            in_place: rng.bool() && kind.can_work_in_place(),
            start: rng.usize(..=max_len - len) & !7,
            skew_seed: if rng.bool() { 0 } else { rng.usize(1..64) },
            output_bytes: 0,
            late: (rng.u8(..16) == 0).then(|| (rng.usize(..world), rng.u64(..50_000))),
        }
    }

    /// The elements of a rank's section that it reads.
    pub fn input(&self, rank: usize) -> Range<usize> {
        let start = self.start + self.skew(rank);
        start..start + self.len
    }

    /// The bytes of a rank's output arena for its result, and then for a norm's new residual.
    pub fn outputs(&self, rank: usize) -> Range<usize> {
        let start = self.output_bytes + self.skew(rank) * self.dtype.size();
        start..start + 2 * self.len * self.dtype.size()
    }

    /// Those after them for a norm's scales.
    pub fn scales(&self) -> Range<usize> {
        let start = self.output_bytes
            + (2 * (self.len + MAX_SKEW + 1) * self.dtype.size()).next_multiple_of(16);
        match self.kind {
            Kind::Norm { hidden, gives_fp8: true, .. } => start..start + 4 * (self.len / hidden),
            _ => start..start,
        }
    }

    /// Those after the scales for its codes.
    pub fn codes(&self, rank: usize) -> Range<usize> {
        let scales = self.scales();
        let start = (scales.end + 1).next_multiple_of(16) + self.skew(rank);
        start..start + if scales.is_empty() { 0 } else { self.len }
    }

    /// The elements of a norm's residual that a rank holds.
    pub fn residual(&self, rank: usize, world: usize) -> Range<usize> {
        match self.kind {
            Kind::Norm { hidden, is_sharded: true, .. } => {
                let start = |rank: usize| rank * (self.len / hidden) / world * hidden;
                start(rank)..start(rank + 1)
            }
            Kind::Norm { .. } => 0..self.len,
            _ => 0..0,
        }
    }

    /// The elements of a rank's result that the call writes, beside a norm's new residual.
    pub fn written(&self, rank: usize, world: usize) -> Vec<Range<usize>> {
        let whole = match self.kind {
            Kind::AllToAll { is_uneven: true } => {
                return (0..world).map(|peer| self.uneven_part(peer, rank + peer, world)).collect();
            }
            Kind::ReduceScatter(_) | Kind::Scatter { .. } => self.part(rank, world),
            Kind::Reduce(_, root) | Kind::Gather { root } if root != rank => 0..0,
            _ => 0..self.len,
        };
        vec![whole]
    }

    pub fn part(&self, rank: usize, world: usize) -> Range<usize> {
        rank * self.len / world..(rank + 1) * self.len / world
    }

    /// All, half or none of the part for `peer`, by the sum of the two ranks.
    pub fn uneven_part(&self, peer: usize, both: usize, world: usize) -> Range<usize> {
        let part = self.part(peer, world);
        part.start..part.end - part.len() * (both % 3) / 2
    }

    /// With a seed, no rank's view starts on 16 bytes.
    fn skew(&self, rank: usize) -> usize {
        if self.skew_seed == 0 { 0 } else { [1, 2, 3, 5, 6, 7][(self.skew_seed + rank) % 6] }
    }
}
