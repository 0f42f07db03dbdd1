//! Exposes what a kernel's author builds on. Unless a kernel says otherwise, a thread has one item.

use core::marker::PhantomData;

use rankfold_kernels::all_reduce::AllReduce;
use rankfold_kernels::tiles::Codec;
use rankfold_kernels::{Bf16, Float, Kernel, Slice, SliceMut, Summable, Thread, math};

/// What a kernel reads, what it writes, and whatever else it needs.
#[derive(Clone, Copy)]
#[repr(C)]
#[expect(missing_docs, reason = "each kernel says what they hold")]
pub struct Args<I, O, X> {
    pub input: Slice<I>,
    pub output: SliceMut<O>,
    pub extra: X,
}

/// Gives each value's `exp`, `log`, `sqrt`, `rsqrt`, `tanh` and `fma(x, x, -1)`.
pub struct Math;

/// Narrows eight values into the output, and widens those again into `extra`.
pub struct Through<T>(PhantomData<T>);

/// Gives each thread the ballot, `any` and `all` of whether its warp's words are odd. `extra` has words for their sum,
/// least, greatest and bitwise or, one that the first thread to swap its 0 gets, and the count of those that did.
/// Its `f32` gets the sum of their lowest bits.
pub struct VotesAndAtomics;

/// Encodes a vec8.
pub struct Encode;

/// Decodes a vec8, or gives ones if its tile is not there.
pub struct Decode;

/// All-reduces in any grid of whole warps.
pub struct Sum<T>(PhantomData<T>);

macro_rules! kernel {
    ($kernel:ty $(where $T:ident: $bound:path)?, $args:ty, |$t:ident, $item:ident, $pattern:pat_param| $body:block) => {
        impl$(<$T: $bound + Send + Sync + 'static>)? Kernel for $kernel {
            type Args = $args;

            #[inline(always)]
            unsafe fn run($t: Thread<'_>, $pattern: &$args) {
                let $item = u64::from($t.block() * $t.block_size() + $t.index());
                $body
            }
        }
    };
}

kernel!(Math, Args<f32, f32, u64>, |t, item, args| {
    let Some(x) = args.input.get(t, item) else { return };
    let all = [math::exp(x), math::log(x), math::sqrt(x), math::rsqrt(x), math::tanh(x), math::fma(x, x, -1.0), 0.0, 0.0];
    args.output.part(6 * item, 6).set_eight(t, 0, all);
});

kernel!(Through<T> where T: Float, Args<f32, T, SliceMut<f32>>, |t, item, args| {
    args.output.set_eight(t, 8 * item, args.input.get_eight(t, 8 * item));
    args.extra.set_eight(t, 8 * item, args.output.get_eight(t, 8 * item));
});

kernel!(VotesAndAtomics, Args<u32, u32, Counters>, |t, item, args| {
    let (word, Counters { words, sum }) = (args.input.get(t, item).unwrap_or(0), args.extra);
    let (Some(first), Some(_), Some(sum)) = (words.place(0), words.place(5), sum.place(0)) else { return };
    // SAFETY: the whole grid comes here, in whole warps, and the places lie in their slices.
    unsafe {
        args.output.set(t, 3 * item, t.ballot(word % 2 == 1));
        args.output.set(t, 3 * item + 1, t.any(word % 2 == 1).into());
        args.output.set(t, 3 * item + 2, t.all(word % 2 == 1).into());
        t.fetch_add(first, word);
        t.fetch_min(first.at(1), word);
        t.fetch_max(first.at(2), word);
        t.fetch_or(first.at(3), word);
        t.fetch_add(first.at(5), (t.compare_and_swap(first.at(4), 0, word) == 0).into());
        t.fetch_add_f32(sum, (word % 2) as f32);
    }
});

kernel!(Encode, Args<Bf16, u8, Codec>, |t, item, args| {
    // SAFETY: the launch has whole warps.
    unsafe { args.extra.encode::<Bf16>(t, args.input.get_eight(t, 8 * item), args.output, item) }
});

kernel!(Decode, Args<u8, Bf16, Codec>, |t, item, args| {
    args.output.set_eight(t, 8 * item, args.extra.decode::<Bf16>(t, args.input, item).unwrap_or([1.0; 8]));
});

/// See [`VotesAndAtomics`].
#[derive(Clone, Copy)]
#[repr(C)]
#[expect(missing_docs, reason = "the kernel says what they hold")]
pub struct Counters {
    pub words: SliceMut<u32>,
    pub sum: SliceMut<f32>,
}

impl<T: Summable + Send + Sync + 'static> Kernel for Sum<T> {
    type Args = Args<T, T, AllReduce<T>>;
    const MAX_REGISTERS: u32 = 96;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &Self::Args) {
        // SAFETY: every thread comes here, a block's threads take the same steps, and their vec8s ascend.
        unsafe {
            args.extra.run(
                t,
                #[inline(always)]
                |t, exchange| {
                    let mut first = t.block() * t.block_size();
                    while 8 * u64::from(first) < args.input.len() {
                        let vec8 = first + t.index();
                        let sums =
                            exchange.sum(Some(vec8), args.input.get_eight(t, 8 * u64::from(vec8)));
                        args.output.set_eight(t, 8 * u64::from(vec8), sums);
                        first += t.grid_size() * t.block_size();
                    }
                },
            )
        }
    }
}
