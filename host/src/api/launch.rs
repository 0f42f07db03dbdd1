//! Launching a kernel of your own on buffers, alone or with an all-reduce inside.

use bytemuck::Pod;
use rankfold_kernels::all_reduce::AllReduce;
use rankfold_kernels::{self as kernels, Bits, Global, Slice, SliceMut, Summable};

use crate::collective::Call;
use crate::collective::in_kernel::{self, InKernel};
use crate::runtime::{DataType, Region};
use crate::{
    Communicator, Error, F8E4M3, F8E5M2, Function, Queue, Result, Shape, View, ViewMut, bf16, f16,
};

/// A launch that is being put together. It turns the buffers of its queue into a kernel's slices, and a
/// [`Graph`](crate::Graph) that captures it keeps those alive.
#[must_use]
pub struct Launch<'a, A> {
    function: &'a Function<A>,
    queue: Queue,
    shape: Shape,
    reads: Vec<Region<'a>>,
    writes: Vec<Region<'a>>,
}

/// An element type that a kernel has too.
pub trait KernelElement: Pod + sealed::Sealed {
    /// The same bits, as `rankfold-kernels` names them.
    type InKernel: Bits;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! kernel_elements {
    ($($host:ty => $kernel:ty),*) => {$(
        impl sealed::Sealed for $host {}

        impl KernelElement for $host {
            type InKernel = $kernel;
        }

        const _: () = assert!(size_of::<$host>() == size_of::<$kernel>());
    )*};
}

kernel_elements!(
    u8 => u8, u16 => u16, u32 => u32, u64 => u64, i8 => u8, i32 => i32, i64 => i64, f32 => f32, f64 => f64,
    f16 => kernels::F16, bf16 => kernels::Bf16, F8E4M3 => kernels::F8E4M3, F8E5M2 => kernels::F8E5M2
);

impl<A> Function<A> {
    /// Begins a launch on `queue`.
    pub fn launch(&self, queue: &Queue, shape: Shape) -> Launch<'_, A> {
        Launch {
            function: self,
            queue: queue.clone(),
            shape,
            reads: Vec::new(),
            writes: Vec::new(),
        }
    }

    /// The most blocks of this size and shared memory in a [launch with an all-reduce](Launch::enqueue_with_all_reduce)
    /// on `comm`. They wait for the other ranks, so all must be resident at once. It is 0 if the block is too large.
    pub fn max_grid(&self, comm: &Communicator, block: u32, shared_bytes: u32) -> Result<u32> {
        in_kernel::max_grid(&comm.rank, self, block, shared_bytes)
    }
}

impl<'a, A: Copy + Send + Sync + 'static> Launch<'a, A> {
    /// A buffer or a view as an argument that the kernel reads.
    pub fn read<T: KernelElement>(
        &mut self,
        buffer: impl Into<View<'a, T>>,
    ) -> Result<Slice<T::InKernel>> {
        let view = buffer.into();
        self.queue.expect_same("buffer", view.region.queue)?;
        self.reads.push(view.region);
        // SAFETY: whoever enqueues a launch vouches that its slices are its own.
        Ok(unsafe { Slice::from_raw_parts(Global::new(view.region.address), view.len() as u64) })
    }

    /// The same for one that it writes, and may read.
    pub fn write<T: KernelElement>(
        &mut self,
        buffer: impl Into<ViewMut<'a, T>>,
    ) -> Result<SliceMut<T::InKernel>> {
        let view = buffer.into().0;
        self.queue.expect_same("buffer", view.region.queue)?;
        self.writes.push(view.region);
        // SAFETY: as in `read`.
        Ok(unsafe { SliceMut::from_raw_parts(Global::new(view.region.address), view.len() as u64) })
    }

    /// Enqueues the kernel.
    ///
    /// # Safety
    /// As for [`Queue::launch`], and the slices in `args` are from this launch.
    pub unsafe fn enqueue(self, args: &A) -> Result<()> {
        self.queue.check_launch(self.function, self.shape)?;
        let uses =
            || self.reads.iter().chain(&self.writes).filter_map(|region| region.keep_alive());
        // SAFETY: the device is right, and the caller vouches for the rest.
        unsafe { self.queue.enqueue(self.function, self.shape, args, uses) }
    }

    /// Enqueues a kernel that [sums](rankfold_kernels::all_reduce) `len` values over the ranks of `comm` itself. `args`
    /// puts the handle for that into the arguments, and makes no call of rankfold's.
    ///
    /// It is a collective call like any other, on one machine: the same as an [`all_reduce`](Communicator::all_reduce) with
    /// `Op::Sum.using(Algorithm::OneShot)`. If it fails, the buffers that the launch writes, of which it may have two,
    /// become all-ones bytes. The launch is on the communicator's queue, with blocks of whole warps and no more than
    /// [`max_grid`](Function::max_grid). `len` is limited by the workspace, and the error names that limit.
    ///
    /// # Safety
    /// As for [`enqueue`](Self::enqueue), and the kernel calls the handle's `run`, whose conditions it meets. No
    /// other launch gets that handle.
    pub unsafe fn enqueue_with_all_reduce<T: Summable, const N: usize, const EXACT: bool>(
        self,
        comm: &mut Communicator,
        len: usize,
        args: impl Fn(AllReduce<T, N, EXACT>) -> A,
    ) -> Result<()> {
        comm.queue().expect_same("the launch", &self.queue)?;
        if self.writes.len() > 2 {
            return Err(Error::invalid(
                "the buffers that it writes",
                self.writes.len(),
                "2 at most, with an all-reduce",
            ));
        }
        let kind = InKernel {
            function: self.function,
            shape: self.shape,
            len,
            element_bytes: size_of::<T>(),
            exact_world: EXACT.then_some(N),
            reads: &self.reads,
            second_output: self.writes.get(1).copied(),
            // SAFETY: it gets this launch's communicator, after planning has checked the world and the columns.
            args: &|comm, columns| args(unsafe { AllReduce::new(comm, columns) }),
        };
        let nothing = Region::empty(&self.queue);
        comm.submit(&Call::new(
            &kind,
            nothing,
            self.writes.first().copied().unwrap_or(nothing),
            DataType::from(T::DTYPE),
        ))
    }
}

impl<A> std::fmt::Debug for Launch<'_, A> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Launch")
            .field("function", self.function)
            .field("shape", &self.shape)
            .finish_non_exhaustive()
    }
}
