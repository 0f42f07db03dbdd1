//! What all ranks must share in a call.

use std::fmt;

use rankfold_kernels::protocol::signature::{self, Field};

use super::Call;
use crate::Op;
use crate::plan::{Pattern, Plan, Protocol};
use crate::runtime::ElementType;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Kind {
    AllReduce,
    AllReduceRmsNorm,
    SplitAllReduceRmsNorm,
    AllGather,
    ReduceScatter,
    Broadcast,
    Barrier,
    Reduce,
    Gather,
    Scatter,
    AllToAll,
    UnevenAllToAll,
    SendRecv,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Signature {
    pub kind: Kind,
    pub element: ElementType,
    /// Of one part, if a buffer has several.
    pub len: usize,
    pub plan: Plan,
    pub op: Option<Op>,
    pub is_premultiplied: bool,
    pub root: Option<usize>,
    /// Otherwise the plan follows from the rest on each machine, whose links may differ.
    pub is_plan_shared: bool,
    /// The fields that only some kinds have.
    pub details: signature::Signature,
}

impl Signature {
    #[inline]
    pub(super) fn new(kind: Kind, call: &Call<'_>, plan: Plan) -> Self {
        let Call { input, output, element, factor, context, .. } = *call;
        let len = element.len_of(input.bytes.min(output.bytes));
        let details = signature::Signature::default().with(Field::CONTEXT, context);
        Self {
            kind,
            element,
            len,
            plan,
            op: None,
            is_premultiplied: factor.is_some(),
            root: None,
            is_plan_shared: false,
            details,
        }
    }

    /// As the kernels compare it.
    #[inline]
    pub fn pack(&self) -> signature::Signature {
        let (protocol, codec) = match self.plan.protocol {
            Protocol::Lamport => (0, 0),
            Protocol::Push => (1, 0),
            Protocol::Pull => (2, 0),
            Protocol::Coded(format) => {
                (3, (format.width.tile_bytes() / 128) << 4 | format.dtype as u32)
            }
            Protocol::ZeroCopy { staged } => (4 + u32::from(staged), 0),
        };
        let pattern = match self.plan.pattern {
            Pattern::OneShot => 0,
            Pattern::TwoShot => 1,
            Pattern::Ring => 2,
            Pattern::Tree { group_size } => 2 + group_size,
        };
        let algorithm = if self.is_plan_shared { pattern << 4 | protocol << 1 | 1 } else { 0 };
        self.details
            .with(Field::KIND, self.kind as u32)
            .with(Field::ELEMENT_TYPE, self.element.code())
            .with(Field::LENGTH, self.len as u32)
            .with(Field::LENGTH_HIGH, (self.len >> 31) as u32)
            .with(Field::ROOT, self.root.unwrap_or(0) as u32)
            .with(
                Field::OPERATOR,
                if self.is_premultiplied { u32::MAX } else { self.op.map_or(0, |op| op as u32) },
            )
            .with(Field::CODEC, codec)
            .with(Field::ALGORITHM, algorithm)
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, element, len, plan, op, root, .. } = self;
        let name = match kind {
            Kind::AllReduce => "all-reduce",
            Kind::AllReduceRmsNorm => "all-reduce with RMSNorm",
            Kind::SplitAllReduceRmsNorm => "split all-reduce with RMSNorm",
            Kind::AllGather => "all-gather",
            Kind::ReduceScatter => "reduce-scatter",
            Kind::Broadcast => "broadcast",
            Kind::Reduce => "reduce",
            Kind::Gather => "gather",
            Kind::Scatter => "scatter",
            Kind::AllToAll => "all-to-all",
            Kind::UnevenAllToAll => return write!(f, "uneven all-to-all of {element}"),
            Kind::SendRecv => return write!(f, "{len} sends and receives"),
            Kind::Barrier => return f.write_str("barrier"),
        };
        write!(f, "{name} of {len} × {element}")?;
        let prefix = if self.is_premultiplied { "pre-multiplied " } else { "" };
        op.map_or(Ok(()), |op| write!(f, " ({prefix}{op})"))?;
        let direction = if matches!(kind, Kind::Reduce | Kind::Gather) { "to" } else { "from" };
        root.map_or(Ok(()), |root| write!(f, " {direction} rank {root}"))?;
        write!(f, ": {plan}")
    }
}
