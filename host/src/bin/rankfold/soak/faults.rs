//! Planted faults: one rank departs from a batch's first call, and no rank may get a result.

use std::iter;

use anyhow::{Result, bail, ensure};
use fastrand::Rng;

use super::calls::{Batch, Call, Kind, Type};
use rankfold::Error;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Fault {
    OtherLength,
    OtherType,
    SkippedCall,
    AddedCall,
    /// It makes no call, and the others are aborted while they wait for it.
    Absent,
}

impl Fault {
    /// A fault that makes a difference in `batch`, and the calls of the rank that has it.
    pub fn random(batch: &Batch, rng: &mut Rng) -> (Self, Batch) {
        use Fault::*;
        loop {
            let fault = [OtherLength, OtherType, SkippedCall, AddedCall, Absent][rng.usize(..5)];
            let mut odd = batch.clone();
            let (first, calls) = (&batch.calls[0], &mut odd.calls);
            let is_barrier = matches!(first.kind, Kind::Barrier);
            let is_typed = !is_barrier && !matches!(first.kind, Kind::ByteSum(_));
            match fault {
                OtherLength if first.len > 0 => calls[0].len = 0,
                // The other type takes no more memory, and allows the same options.
                OtherType if first.dtype == Type::F16 && is_typed => calls[0].dtype = Type::Bf16,
                SkippedCall
                    if calls[1].len != first.len
                        && is_by_length(first)
                        && is_by_length(&calls[1]) =>
                {
                    calls.remove(0);
                }
                AddedCall if !is_barrier => {
                    let mut barrier = first.clone();
                    (barrier.kind, barrier.len) = (Kind::Barrier, 0);
                    calls.insert(0, barrier);
                }
                Absent => calls.clear(),
                _ => continue,
            }
            return (fault, odd);
        }
    }

    /// Checks what a rank's wait gave.
    pub fn check_error(self, rank: usize, outcome: rankfold::Result<()>) -> Result<()> {
        match (self, &outcome) {
            (Self::Absent, Err(Error::Aborted { .. })) => Ok(()),
            (_, Err(Error::Mismatch { .. })) if self != Self::Absent => Ok(()),
            _ => bail!("rank {rank} got {outcome:?}"),
        }
    }
}

/// Checks that every output of `rank`'s calls is all ones.
pub(super) fn check_poison(batch: &Batch, rank: usize, world: usize, arena: &[u8]) -> Result<()> {
    for call in &batch.calls {
        let (outputs, size) = (&arena[call.outputs(rank)], call.dtype.size());
        let residual = call.residual(rank, world);
        let ranges = call
            .written(rank, world)
            .into_iter()
            .chain(iter::once(call.len + residual.start..call.len + residual.end));
        let mut written = ranges
            .flat_map(|range| &outputs[range.start * size..range.end * size])
            .chain(&arena[call.scales()])
            .chain(&arena[call.codes(rank)]);
        ensure!(written.all(|&byte| byte == u8::MAX), "rank {rank} has no poison from {call:?}");
    }
    Ok(())
}

/// Whether a call's signature holds its `len`, and not a part of that.
fn is_by_length(call: &Call) -> bool {
    !call.kind.has_parts() && !matches!(call.kind, Kind::ByteSum(_))
}
