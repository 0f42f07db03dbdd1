//! The barrier, which is a call with nothing but its signature.

use super::{Call, Collective, Kind, Launcher, Rank, Signature};
use crate::Result;
use crate::plan::{Pattern, Plan, Protocol};

/// The call's buffers are empty.
pub(crate) struct Barrier;

impl Collective for Barrier {
    fn plan(&self, _: &Rank, _: &Call<'_>) -> Result<Plan> {
        Ok(Pattern::OneShot.by(Protocol::Lamport))
    }

    fn signature(&self, _: &Rank, call: &Call<'_>, plan: Plan) -> Signature {
        Signature::new(Kind::Barrier, call, plan)
    }

    unsafe fn launch(&self, _: &Launcher<'_>, _: &Call<'_>, _: Plan) -> Result<()> {
        Ok(())
    }
}
