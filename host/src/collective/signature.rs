//! What all ranks must share in a call, and the launch that compares it.

use std::fmt;

use rankfold_kernels::collective::agree;
use rankfold_kernels::protocol::phase::SHARED_BYTES;
use rankfold_kernels::{Pack, catalog, warp};

use super::{Call, Launcher};
use crate::plan::Plan;
use crate::runtime::ElementType;
use crate::{Op, Result, Shape};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Signature {
    pub name: &'static str,
    pub element: ElementType,
    /// Of the smaller buffer.
    pub len: usize,
    pub plan: Plan,
    pub op: Option<Op>,
    pub root: Option<usize>,
    /// Any further arguments.
    pub details: [u32; 4],
}

impl Signature {
    pub(super) fn new(name: &'static str, call: &Call<'_>, plan: Plan) -> Self {
        let Call { input, output, element, .. } = *call;
        let len = element.len_of(input.bytes.min(output.bytes));
        Self { name, element, len, plan, op: None, root: None, details: [0; 4] }
    }

    /// Enqueues a launch that gives up unless every rank has this signature.
    #[cold]
    pub fn enqueue_check(&self, on: &Launcher<'_>) -> Result<()> {
        let (checksum, len) = (crc32fast::hash(format!("{self:?}").as_bytes()), self.len as u64);
        // With 31 bits in each, no word is the sentinel.
        let call =
            Pack([checksum, len as u32, (len >> 31) as u32, 0].map(|word| word & u32::MAX >> 1));
        let shape = Shape::new(1, warp::SIZE).shared_bytes(SHARED_BYTES);
        let kernel = on.rank.kernels.get::<catalog::Agree>().general();
        // SAFETY: it is one warp, which every budget holds, and there is no step but the report's.
        unsafe {
            on.launch(kernel, shape, |comm| agree::Args { comm, call })?;
            on.rank.inter_node().map_or(Ok(()), |nodes| on.on_rail(nodes, checksum, &[]))
        }
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, element, len, plan, op, root, .. } = self;
        write!(f, "{name} of {len} × {element}")?;
        op.map_or(Ok(()), |op| write!(f, " ({op})"))?;
        root.map_or(Ok(()), |root| write!(f, " from rank {root}"))?;
        write!(f, ": {plan}")
    }
}
