//! Moving a [channel's](super::channel) chunks, a *segment* at a time: `U` packs for each lane of
//! one warp.
//!
//! A segment's loads are all in flight together and differ by constant offsets, so a block of any
//! size keeps its multiprocessor's path to memory busy.

use crate::span::{Span, Window};
use crate::unroll::{rolled, strided, unroll};
use crate::{Global, Pack, Thread, warp};

/// Where each owner's chunks lie in a caller's buffer.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Shares {
    /// The whole buffer, or its first part.
    pub span: Span,
    /// From one owner's part to the next, or 0.
    pub part_bytes: u64,
    /// The number of owners that the span is dealt out to, a chunk at a time. Otherwise 1.
    pub dealt_to: u32,
}

impl Shares {
    /// The `chunk` packs of `owner` from unit `first` on, as far as the buffer holds them.
    #[inline(always)]
    pub fn chunk(&self, owner: u32, first: u64, chunk: u32) -> Window {
        let start = self.span.start.cast::<u8>().at(u64::from(owner) * self.part_bytes).cast();
        let before = if self.dealt_to > 1 { owner * chunk } else { 0 };
        let index = first * u64::from(self.dealt_to) + u64::from(before);
        Span { start, ..self.span }.window(index).first(chunk)
    }
}

/// This warp's segments of `count` chunks: the number of each one's chunk, and its first pack there.
/// The block takes the chunks in turn.
#[inline(always)]
pub fn segments<const U: usize>(
    t: Thread<'_>,
    count: u32,
    chunk: u32,
) -> impl Iterator<Item = (u32, u32)> {
    let packs = U as u32 * warp::SIZE;
    let each = chunk.div_ceil(packs).max(1);
    let all = strided(t.warp(), count * each, t.block_size() / warp::SIZE);
    all.map(move |segment| (segment / each, segment % each * packs))
}

/// What arrived in `slot` for the chunk `like`, in whole packs.
#[inline(always)]
pub fn arrived(slot: Global<Pack>, like: Window) -> Window {
    Window::new(slot, (like.bytes + 15) & !15).kept_if(true)
}

/// Copies the segment of the chunk `from` that starts at pack `start`, to the same place in `output`
/// and in each of `slots`.
///
/// # Safety
/// The windows' spans are live, and whole if `WHOLE`. `output` is as long as `from`, up to padding,
/// or is empty. Each slot holds the chunk.
#[inline(always)]
pub unsafe fn relay<const U: usize, const WHOLE: bool>(
    t: Thread<'_>,
    start: u32,
    from: Window,
    output: Window,
    slots: impl Iterator<Item = Global<Pack>> + Clone,
) {
    let segment = |chunk: Window| chunk.skip(start).first(U as u32 * warp::SIZE);
    let (from, output) = (segment(from), segment(output));
    // SAFETY: only packs that `from` holds are touched.
    unsafe {
        if WHOLE || from.is_whole() & output.is_whole() {
            let (from, output) = (from.skip(t.lane()), output.skip(t.lane()));
            let (offset, mut packs) = (|u: usize| u as u32 * warp::SIZE, [Pack::ZERO; U]);
            unroll!(u < U => { packs[u] = from.load::<true>(t, offset(u)) });
            for slot in slots {
                let slot = Window { start: slot.at((start + t.lane()).into()), ..from };
                unroll!(u < U => { slot.kept_if(true).store::<true>(t, offset(u), packs[u]) });
            }
            unroll!(u < U => { output.store::<true>(t, offset(u), packs[u]) });
        } else {
            for offset in rolled(0, U as u32).map(|u| u * warp::SIZE + t.lane()) {
                if from.reaches(offset) {
                    let pack = from.load_any(t, offset);
                    slots.clone().for_each(|slot| t.store(slot.at((start + offset).into()), pack));
                    output.store_any(t, offset, pack);
                }
            }
        }
    }
}
