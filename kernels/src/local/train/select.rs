//! Keeping the values of largest magnitude, by a radix search for the smallest *key* that is kept.
//!
//! A key is a value's bits without the sign. Each of three passes counts one digit of the keys that
//! share the digits found so far. The second also *marks* the values that can be kept, and all
//! later launches load only those. A count, a scan and a write then put the kept values in order.

use super::begin;
use super::fragment::for_elements;
use super::reduce::store_partial;
use super::scan::scan;
use super::tiles::{BATCH, BLOCK, Runs, TILE_LEN};
use crate::op::Sum;
use crate::unroll::{strided, unroll};
use crate::{Global, Kernel, Pack, Shared, Thread, warp};

/// The values of the widest digit.
pub const BINS: u32 = 2048;

pub const PASSES: u32 = 3;

/// The shared memory of every launch here.
pub const SHARED_BYTES: u32 = 4 * BINS;

/// The threads of [`Pick`] and of [`Scan`], which are one block.
pub const SCAN_BLOCK: u32 = BINS / 8;

/// The most runs that [`Scan`] takes.
pub const MAX_RUNS: u32 = 8 * SCAN_BLOCK;

/// The bytes of marks for each tile: one for each quad, with a bit for each of its values.
pub const MARK_BYTES: u32 = TILE_LEN / 4;

const ABOVE_ALL_KEYS: u32 = 1 << 31;

/// A launch is sound if the tiles are one buffer of under 2^32 `f32`, all that it names is live and
/// disjoint, and it has [`SHARED_BYTES`]. Unless its kernel is one block, it has a [`BLOCK`] for
/// each run.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Args {
    pub runs: Runs,
    pub search: Global<Pack>,
    /// [`BINS`] counts, which are 0 before and after a selection.
    pub histogram: Global<u32>,
    pub marks: Global<u8>,
    /// For each run, its keys above the last that is kept, and in the high word those equal to it.
    pub tallies: Global<u64>,
    /// Both hold `capacity`.
    pub values: Global<u32>,
    pub indices: Global<u32>,
    /// The number of candidates, and the number that are kept.
    pub counts: Global<u32>,
    /// 0, or a flat buffer for what is dropped. It is not written if a value is not finite.
    pub residual: Global<f32>,
    pub capacity: u32,
    /// The smallest key of a candidate.
    pub threshold: u32,
    pub run_count: u32,
    pub pass: u32,
}

/// How far the search has come.
#[derive(Clone, Copy)]
struct Search {
    /// The digits found so far, with zeros after them.
    prefix: u32,
    /// How many of the keys with those digits are kept.
    wanted: u32,
    is_finite: bool,
}

/// Counts a digit of all keys, in the first two passes.
pub struct Histogram;

/// Counts the last digit, of the marked keys.
pub struct MarkedHistogram;

/// Finds a digit from its counts, and clears them.
pub struct Pick;

pub struct Tally;

/// Replaces each run's tally by the sum of those before it.
pub struct Scan;

pub struct Write;

impl Kernel for Histogram {
    type Args = Args;
    const MAX_REGISTERS: u32 = 48;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &Args) {
        // SAFETY: the launch meets the conditions of `Args`, and every tile has all its marks.
        unsafe {
            let counter = Counter::open(t, args);
            for index in args.runs.of_block(t) {
                // The first pass has left its last tiles in the cache.
                let index = if args.pass == 0 { index } else { args.runs.tiles.count - 1 - index };
                let tile = args.runs.tiles.get(t, index);
                let packs = tile.own.of_floats().load::<BATCH>(t);
                let (own, mut marks) = (tile.own.unshared(), [0u8; BATCH]);
                for_elements!(k < BATCH, j => {
                    let key = key(packs[k].0[j]);
                    if own.has::<BATCH>(t, k, j) & (key >= counter.least) {
                        marks[k] |= 1 << j;
                        counter.count(t, key);
                    }
                });
                if args.pass != 0 {
                    let first = args.marks.at(tile.offset / 4 + u64::from(t.index()));
                    unroll!(k < BATCH => { t.store(first.at(k as u64 * u64::from(BLOCK)), marks[k]) });
                    if counter.search.is_finite & !args.residual.is_null() {
                        tile.floats_in(args.residual).store(t, packs);
                    }
                }
            }
            counter.close(t, args);
        }
    }
}

impl Kernel for MarkedHistogram {
    type Args = Args;
    const MAX_REGISTERS: u32 = 32;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &Args) {
        // SAFETY: the launch meets the conditions of `Args`.
        unsafe {
            let counter = Counter::open(t, args);
            for first in args.steps(t) {
                args.marked(t, first).for_each(t, |_, bits| {
                    if key(bits) >= counter.least {
                        counter.count(t, key(bits));
                    }
                });
            }
            counter.close(t, args);
        }
    }
}

impl Kernel for Pick {
    type Args = Args;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &Args) {
        begin(t);
        let (top, mut counts, mut own) = (BINS - 1 - 8 * t.index(), [0u32; 8], 0);
        let (bin, word) = (|i: usize| top - i as u32, |i| args.search.cast::<u32>().at(i));
        // SAFETY: the launch meets the conditions of `Args`. The scan's barrier lies between the
        // loads of the search and the stores, of which each word has at most one.
        unsafe {
            let Search { prefix, mut wanted, .. } = args.search(t);
            unroll!(i < 8 => { counts[i] = t.load(args.histogram.at(bin(i).into())) });
            unroll!(i < 8 => {
                t.store(args.histogram.at(bin(i).into()), 0);
                own += counts[i];
            });
            let (above, found) = scan(t, own.into());
            if args.pass == 0 {
                wanted = args.capacity.min(found as u32);
                if t.index() == 0 {
                    t.store(args.counts, found as u32);
                    t.store(args.counts.at(1), wanted);
                    // This thread's bins are those of infinity and NaN.
                    t.store(word(2), (own == 0).into());
                    if wanted == 0 {
                        t.store(word(0).cast(), u64::from(ABOVE_ALL_KEYS));
                    }
                }
            }
            let mut through = above as u32;
            unroll!(i < 8 => {
                let above = through;
                through += counts[i];
                if (above < wanted) & (wanted <= through) {
                    t.store(word(0), prefix + (bin(i) << args.shift()));
                    t.store(word(1), wanted - above);
                }
            });
        }
    }
}

impl Kernel for Tally {
    type Args = Args;
    const MAX_REGISTERS: u32 = 32;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &Args) {
        begin(t);
        // SAFETY: the launch meets the conditions of `Args`.
        unsafe {
            let (last, mut total) = (args.search(t).prefix, 0);
            for first in args.steps(t) {
                total += args.marked(t, first).tally(t, last);
            }
            store_partial(t, args.tallies, total, Sum);
        }
    }
}

impl Kernel for Scan {
    type Args = Args;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &Args) {
        begin(t);
        let (run, mut tallies, mut own) = (|i: usize| 8 * t.index() + i as u32, [0u64; 8], 0);
        // SAFETY: the launch meets the conditions of `Args`, and only runs that exist are touched.
        unsafe {
            unroll!(i < 8 => {
                if run(i) < args.run_count {
                    tallies[i] = t.load(args.tallies.at(run(i).into()));
                }
            });
            unroll!(i < 8 => { own += tallies[i] });
            let mut through = scan(t, own).0;
            unroll!(i < 8 => {
                through += tallies[i];
                if run(i) < args.run_count {
                    t.store(args.tallies.at(run(i).into()), through - tallies[i]);
                }
            });
        }
    }
}

impl Kernel for Write {
    type Args = Args;
    const MAX_REGISTERS: u32 = 40;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &Args) {
        begin(t);
        // SAFETY: the launch meets the conditions of `Args`, the whole block takes every step, and
        // a slot is checked even though the search has made sure of it.
        unsafe {
            let Search { prefix: last, wanted, is_finite } = args.search(t);
            let mut before_step = t.load(args.tallies.at(t.block().into()));
            for first in args.steps(t) {
                let marked = args.marked(t, first);
                let (in_step, of_step) = scan(t, marked.tally(t, last));
                let before = before_step + in_step;
                before_step += of_step;
                // Of equal keys, the first are kept.
                let mut ties = ((before >> 32) as u32).min(wanted);
                let mut slot = before as u32 + ties;
                marked.for_each(t, |index, bits| {
                    let is_tie = (key(bits) == last) & (ties < wanted);
                    if (is_tie | (key(bits) > last)) & (slot < args.capacity) {
                        t.store(args.values.at(slot.into()), bits);
                        t.store(args.indices.at(slot.into()), index);
                        if is_finite & !args.residual.is_null() {
                            t.store(args.residual.at(index.into()), 0.0);
                        }
                        (slot, ties) = (slot + 1, ties + u32::from(is_tie));
                    }
                });
            }
        }
    }
}

impl Args {
    /// Where this pass's digit lies in a key.
    #[inline(always)]
    fn shift(&self) -> u32 {
        10 * (PASSES - 1 - self.pass)
    }

    #[inline(always)]
    unsafe fn search(&self, t: Thread<'_>) -> Search {
        // SAFETY: the caller's launch meets the conditions.
        let words = if self.pass == 0 { Pack::ZERO } else { unsafe { t.load(self.search) } };
        let Pack([prefix, wanted, is_finite, _]) = words;
        Search { prefix, wanted, is_finite: is_finite != 0 }
    }

    /// The first tile of each step through this block's run. In a step, each warp takes a tile.
    #[inline(always)]
    fn steps(&self, t: Thread<'_>) -> impl Iterator<Item = u32> + use<> {
        let run = self.runs.range(t);
        strided(run.start, run.end, BLOCK / warp::SIZE)
    }

    /// This thread's part of the step that begins with the tile `first`.
    #[inline(always)]
    unsafe fn marked(&self, t: Thread<'_>, first: u32) -> Marked {
        let start = (first * TILE_LEN).wrapping_add(u64::BITS * t.index());
        let mut marks = 0;
        if first + t.warp() < self.runs.range(t).end {
            // SAFETY: every tile has all its marks.
            let Pack(words) = unsafe { t.load(self.marks.at((start / 4).into()).cast()) };
            unroll!(i < 4 => {
                let pairs = (words[i] | words[i] >> 4) & 0x00FF_00FF;
                marks |= u64::from((pairs | pairs >> 8) & 0xFFFF) << (16 * i);
            });
        }
        Marked { values: Global::new(self.runs.tiles.start), start, marks }
    }
}

/// 64 consecutive values, and their marks. Its unsafe methods need the marked ones to be live.
#[derive(Clone, Copy)]
struct Marked {
    values: Global<u32>,
    start: u32,
    marks: u64,
}

impl Marked {
    /// Gives the index and the bits of each marked value, in order.
    #[inline(always)]
    unsafe fn for_each(mut self, t: Thread<'_>, mut take: impl FnMut(u32, u32)) {
        while self.marks != 0 {
            let index = self.start + self.marks.trailing_zeros();
            self.marks &= self.marks - 1;
            // SAFETY: the value is marked.
            take(index, unsafe { t.load(self.values.at(index.into())) });
        }
    }

    /// Its part of [`Args::tallies`].
    #[inline(always)]
    unsafe fn tally(self, t: Thread<'_>, last: u32) -> u64 {
        let (mut above, mut equal) = (0, 0);
        // SAFETY: the caller has the same duties.
        unsafe {
            self.for_each(t, |_, bits| {
                above += u32::from(key(bits) > last);
                equal += u32::from(key(bits) == last);
            });
        }
        u64::from(above) | u64::from(equal) << 32
    }
}

/// A block's histogram, in shared memory. Every thread opens and closes it, in a sound launch.
struct Counter {
    search: Search,
    /// The keys that count are from `least` to before `end`.
    least: u32,
    end: u32,
    shift: u32,
}

impl Counter {
    const BINS: Shared<u32> = Shared::new(0);

    /// Begins the kernel.
    #[inline(always)]
    unsafe fn open(t: Thread<'_>, args: &Args) -> Self {
        // SAFETY: the launch has the shared memory, and the caller brings the block.
        let search = unsafe {
            for at in strided(t.index(), BINS / 4, BLOCK) {
                t.store_shared(Shared::new(0).at(at), Pack::ZERO);
            }
            t.barrier();
            begin(t);
            args.search(t)
        };
        let (least, shift) = (search.prefix.max(args.threshold), args.shift());
        let end = if args.pass == 0 { ABOVE_ALL_KEYS } else { search.prefix + (1 << (shift + 10)) };
        Self { search, least, end, shift }
    }

    /// `key` is at least `least`.
    #[inline(always)]
    unsafe fn count(&self, t: Thread<'_>, key: u32) {
        if key < self.end {
            // SAFETY: the digit of such a key has a bin.
            unsafe { t.increment_shared(Self::BINS.at((key - self.search.prefix) >> self.shift)) };
        }
    }

    #[inline(always)]
    unsafe fn close(self, t: Thread<'_>, args: &Args) {
        // SAFETY: both histograms have every bin, and the caller brings the block.
        unsafe {
            t.barrier();
            for bin in strided(t.index(), BINS, BLOCK) {
                let count = t.load_shared(Self::BINS.at(bin));
                if count > 0 {
                    t.fetch_add(args.histogram.at(bin.into()), count);
                }
            }
        }
    }
}

#[inline(always)]
fn key(bits: u32) -> u32 {
    bits & !ABOVE_ALL_KEYS
}
