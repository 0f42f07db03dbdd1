//! The barrier: an all-gather of no bytes.

use rankfold_kernels::protocol::lamport::NOBODY;

use super::{Call, Collective, Launcher, Rank, Signature, all_gather};
use crate::Result;
use crate::plan::{Pattern, Plan, Protocol};
use crate::runtime::Region;

/// It ignores the call's buffers.
pub(crate) struct Barrier;

impl Collective for Barrier {
    fn plan(&self, _: &Rank, _: &Call<'_>) -> Result<Plan> {
        Ok(Pattern::OneShot.by(Protocol::Lamport))
    }

    fn signature(&self, _: &Rank, call: &Call<'_>, plan: Plan) -> Signature {
        Signature::new("barrier", call, plan)
    }

    unsafe fn launch(&self, on: &Launcher<'_>, _: &Call<'_>, _: Plan) -> Result<()> {
        let nothing = Region::empty(on.rank.queue());
        // SAFETY: there are no bytes to touch.
        unsafe {
            all_gather::through_lamport(on, nothing, nothing, NOBODY)?;
            on.rank.inter_node().map_or(Ok(()), |nodes| on.on_rail(nodes, 0, &[]))
        }
    }
}
