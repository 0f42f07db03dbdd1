//! A call's *signature*, which holds all that the ranks must share, and the exchange that compares
//! it.
//!
//! A workspace has two slots for each sender, and calls alternate between them. Each word of a slot
//! has 31 bits of the signature and a tag that flips at every use, so a word is its own flag.
//!
//! # Why a slot is never overwritten early
//!
//! A rank sends signature `n + 2` only after it has taken every peer's `n + 1`, and a peer sends
//! that only after its launch that took `n` has ended. A rank that has given up sends nothing.
//!
//! # Why every rank sees a difference
//!
//! A rank sends to all its peers before it looks at any slot, and does not depend on the call's
//! kernel or grid to find the slots. Unless all signatures are equal, each differs from some other.

use super::device_comm::DeviceComm;
use super::notice::Peer;
use super::wait::{self, FAILED, MISMATCH, MISMATCH_ELSEWHERE, give_up};
use crate::arch::target::opaque;
use crate::unroll::{strided, unroll};
use crate::{Global, Pack, Thread, warp};

/// The two slots of one sender.
pub const SLOTS_PACKS: u32 = 4;

/// In a fresh workspace all bits are set, so the first use of a slot has this one clear.
const TAG: u32 = 1 << 31;

/// Its [fields](Field), in eight words of 31 bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Signature(pub [u32; 8]);

/// Some bits of a signature.
#[derive(Clone, Copy)]
pub struct Field {
    /// The word times 32, plus the lowest bit in it.
    position: u32,
    bits: u32,
    name: &'static str,
}

macro_rules! fields {
    ($($field:ident: word $word:literal, from $shift:literal, $bits:literal bits, $name:literal;)*) => {
        impl Field {
            $(pub const $field: Self = Self { position: 32 * $word + $shift, bits: $bits, name: $name };)*
            const ALL: &[Self] = &[$(Self::$field,)*];
        }
    };
}

// The first difference is reported, so a field stands before those that follow from it.
fields! {
    KIND: word 0, from 0, 5 bits, "the kind of call";
    ELEMENT_TYPE: word 0, from 5, 26 bits, "the element type";
    LENGTH: word 1, from 0, 31 bits, "the length";
    LENGTH_HIGH: word 2, from 0, 13 bits, "the length";
    HIDDEN: word 2, from 13, 18 bits, "the norm's hidden size";
    ROOT: word 3, from 0, 15 bits, "the root";
    OPERATOR: word 3, from 15, 3 bits, "the operator";
    CODEC: word 3, from 18, 11 bits, "the codec or the wire type";
    BIAS: word 3, from 29, 1 bits, "whether the norm has a bias";
    OFFSET_SIGN: word 3, from 30, 1 bits, "the norm's weight offset";
    OFFSET: word 4, from 0, 31 bits, "the norm's weight offset";
    EPSILON: word 5, from 0, 31 bits, "the norm's epsilon";
    CONTEXT: word 6, from 0, 31 bits, "the norm's fusions, or the gradients' lengths, order, buckets, compression or blocks";
    ALGORITHM: word 7, from 0, 14 bits, "the algorithm, or which buffers are registered";
    ALIGNMENT: word 7, from 14, 1 bits, "whether registered views start and end on 16 bytes";
    REMOTE: word 7, from 15, 16 bits, "what another machine called";
}

impl Field {
    /// Not part of a signature, but what a [notice](super::notice) names.
    pub const MESSAGE: Self = Self { position: 255, bits: 0, name: "a send and its receive" };

    /// The [cause](wait::MISMATCH) for a call of `peer` that differs in this field.
    #[inline(always)]
    pub fn differs_at(self, peer: u32) -> u32 {
        MISMATCH + (self.position << 8) + peer
    }

    /// What the field that holds the bit at `position` stands for.
    pub fn name_at(position: u32) -> &'static str {
        Self::ALL
            .iter()
            .chain([&Self::MESSAGE])
            .rfind(|field| field.position <= position)
            .map_or("", |field| field.name)
    }
}

impl Signature {
    /// With the low bits of `value` in `field`, which was clear.
    #[inline(always)]
    #[must_use]
    pub const fn with(mut self, field: Field, value: u32) -> Self {
        let bits = value & ((1 << field.bits) - 1);
        self.0[field.position as usize / 32] |= bits << (field.position % 32);
        self
    }

    /// All words mixed into one. It changes if just one of them does.
    #[inline(always)]
    pub fn digest(self) -> u32 {
        let mut digest = 0u32;
        unroll!(i < 8 => { digest = (digest.rotate_left(13) ^ self.0[i]).wrapping_mul(0x9E37_79B1) });
        digest
    }

    /// The position of the first bit that differs.
    #[inline(always)]
    fn difference(self, other: Self) -> Option<u32> {
        let (mut word, mut bits) = (0, 0);
        unroll!(k < 8 => {
            if self.0[7 - k] != other.0[7 - k] {
                (word, bits) = (7 - k as u32, self.0[7 - k] ^ other.0[7 - k]);
            }
        });
        (bits != 0).then(|| 32 * word + bits.trailing_zeros())
    }
}

/// Waits for the previous launch, and then compares the call's signature with every peer's, unless
/// an earlier launch of the call has. Returns whether the rank has given up, which some lanes may
/// not know.
///
/// Each lane serves `PEERS` ranks, a warp apart. Across machines, `remote` holds 0, or 1 + a rank
/// on this one's rail whose call differs. `meanwhile` runs between the stores and the polls.
///
/// # Safety
/// The first warp of one block makes this call, before it touches global memory. `comm` describes
/// a live communicator of up to `32 * PEERS` ranks, and `remote` is live.
#[inline(always)]
pub unsafe fn exchange<const PEERS: usize>(
    t: Thread<'_>,
    comm: &DeviceComm,
    remote: Option<Global<u32>>,
    meanwhile: impl FnOnce(),
) -> bool {
    let peer = |k: usize| t.index() + k as u32 * warp::SIZE;
    let serves = |peer: u32| (peer < comm.world) & (peer != comm.rank) & (comm.call.compares != 0);
    let slots = |workspace: Global<Pack>, sender: u32| {
        workspace.at((comm.call.slots_packs + SLOTS_PACKS * sender).into())
    };
    // SAFETY: the table has an entry for every rank, and each workspace has slots for every rank.
    unsafe {
        // The table never changes, so these loads need not wait.
        let mut targets = [comm.own; PEERS];
        unroll!(k < PEERS => {
            let workspace = t.load(comm.workspaces.at(peer(k).min(comm.world - 1).into()));
            targets[k] = slots(Global::new(workspace), comm.rank);
        });
        t.wait_for_previous_launch();
        let (state, number) = (t.load_relaxed(comm.state), t.load_relaxed(comm.calls_word()));
        if comm.admit_early != 0 {
            t.admit_next_launch();
        }
        if PEERS > 1 && comm.over_host != 0 {
            // A broadcast's round hears from this rank by its signature alone.
            t.fence();
        }
        let remote_rank = remote.map_or(0, |word| t.load(word));
        let (mut own, slot) =
            (comm.call.signature.with(Field::REMOTE, remote_rank), 2 * (number % 2));
        unroll!(i < 8 => { own.0[i] |= number << 30 & TAG });
        let ([a, b, c, d, e, f, g, h], is_well) = (own.0, state & FAILED == 0);
        unroll!(k < PEERS => {
            if is_well & serves(peer(k)) {
                t.store_relaxed(targets[k].at(slot.into()), Pack([a, b, c, d]));
                t.store_relaxed(targets[k].at(slot.into()).at(1), Pack([e, f, g, h]));
            }
        });
        // Every lane has read the count.
        t.warp_barrier();
        if t.index() == 0 {
            t.store_relaxed(comm.calls_word(), number.wrapping_add(comm.call.compares));
        }
        meanwhile();
        if is_well & (remote_rank != 0) {
            give_up(t, comm, MISMATCH_ELSEWHERE + remote_rank - 1);
            return true;
        }
        for peer in strided(t.index(), PEERS as u32 * warp::SIZE, warp::SIZE) {
            let from = slots(comm.own, peer).at(slot.into());
            if is_well & serves(peer) && !matches(t, comm, own, from, peer, remote.is_some()) {
                return true;
            }
        }
        !is_well
    }
}

/// Waits until `peer`'s slot holds `own`, or gives up.
#[inline(always)]
unsafe fn matches(
    t: Thread<'_>,
    comm: &DeviceComm,
    own: Signature,
    slot: Global<Pack>,
    peer: u32,
    is_across_machines: bool,
) -> bool {
    let (mut theirs, mut differences) = (own, 0);
    // SAFETY: the caller vouches for the slot and the communicator.
    unsafe {
        let has_arrived = wait::for_ranks(
            t,
            comm,
            &Peer(peer),
            #[inline(always)]
            || {
                let (Pack([a, b, c, d]), Pack([e, f, g, h])) =
                    (t.load_relaxed(slot), t.load_relaxed(slot.at(1)));
                (theirs, differences) = (Signature([a, b, c, d, e, f, g, h]), 0);
                unroll!(i < 8 => { differences |= theirs.0[i] ^ own.0[i] });
                // Until every word has the tag, the slot holds some of an earlier signature.
                (differences & TAG != 0).then_some(peer)
            },
        );
        if has_arrived & (differences != 0) {
            core::hint::cold_path();
            unroll!(i < 8 => { theirs.0[i] = opaque(theirs.0[i]) });
            let position = own.difference(theirs).unwrap_or(0);
            // A peer that differs in nothing else names a rank that differs from both.
            let cause = if is_across_machines & (position >= Field::REMOTE.position) {
                MISMATCH_ELSEWHERE + ((theirs.0[7] & !TAG) >> (Field::REMOTE.position % 32)) - 1
            } else {
                MISMATCH + (position << 8) + peer
            };
            give_up(t, comm, cause);
        }
    }
    differences == 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fields_ascend_and_keep_clear_of_each_other_and_of_the_tags() {
        let mut taken = Signature([TAG; 8]);
        for (field, next) in
            Field::ALL.iter().zip(Field::ALL.iter().skip(1).map(Some).chain([None]))
        {
            let alone = Signature::default().with(*field, u32::MAX);
            assert!(alone.0.iter().zip(taken.0).all(|(a, b)| a & b == 0), "{}", field.name);
            assert!(next.is_none_or(|next| next.position > field.position));
            assert_eq!(
                alone.difference(Signature::default()).map(Field::name_at),
                Some(field.name)
            );
            taken = taken.with(*field, u32::MAX);
        }
    }
}
