//! Loading and launching kernels: ours, and those that users write on `rankfold-kernels`.

use std::fmt;
use std::sync::Arc;

use rankfold_kernels::{Entry, EntryInfo, Thread, cluster};

use super::LockedQueue;
use crate::backend::{KeepAlive, KernelCall, Symbol, ptx};
use crate::{Device, Error, Ptx, Queue, Result, Shape};

/// A kernel that is loaded on a device and takes the arguments `A`.
pub struct Function<A> {
    device: Device,
    symbol: Symbol,
    name: &'static str,
    /// Whether its PTX has clusters, the multicast store and the wait of a dependent launch.
    pub(crate) is_for_sm_90: bool,
    run: unsafe fn(Thread<'_>, &A),
}

impl Device {
    /// Loads the kernel `K` from the PTX that was built from it. The emulator runs `K` itself.
    ///
    /// Loading can wait for every kernel on the GPU, so do it before any collective is pending.
    pub fn load<K: Entry>(&self, ptx: Ptx) -> Result<Function<K::Args>> {
        self.load_entry(ptx, &K::INFO, K::run)
    }

    /// `run` is the source of `entry`.
    pub(crate) fn load_entry<A>(
        &self,
        ptx: Ptx,
        entry: &EntryInfo,
        run: unsafe fn(Thread<'_>, &A),
    ) -> Result<Function<A>> {
        let symbol = self.gpu().load(ptx, entry)?;
        let is_for_sm_90 =
            self.has_clusters() && !ptx.pick(90).is_ok_and(|(target, _)| target < 90);
        Ok(Function { device: self.clone(), symbol, name: entry.name, is_for_sm_90, run })
    }

    /// Loads one of rankfold's own kernels.
    pub(crate) fn load_embedded<K: Entry>(&self) -> Result<Function<K::Args>> {
        self.load::<K>(ptx::embedded(K::INFO.module))
    }
}

impl<A> Function<A> {
    /// Its warps that one multiprocessor has registers for.
    pub(crate) fn resident_warps(&self) -> Result<u32> {
        self.device.gpu().resident_warps(self.symbol)
    }

    pub(crate) fn prefer_shared_memory(&self) -> Result<()> {
        self.device.gpu().prefer_shared_memory(self.symbol)
    }
}

impl Queue {
    /// Enqueues a kernel of your own, whose arguments have addresses. [`Function::launch`] takes buffers.
    ///
    /// # Safety
    /// The function's PTX was built from its kernel, and `args` and `shape` meet that kernel's
    /// conditions whenever it runs. A graph does not keep the memory in `args` alive. The
    /// kernel holds nothing that is tied to a host thread, since the emulator moves it among them.
    pub unsafe fn launch<A: Copy + Send + Sync + 'static>(
        &self,
        function: &Function<A>,
        shape: Shape,
        args: &A,
    ) -> Result<()> {
        self.check_launch(function, shape)?;
        // SAFETY: the device is right, and the caller vouches for the rest.
        unsafe { self.enqueue(function, shape, args, || []) }
    }

    pub(crate) fn check_launch<A>(&self, function: &Function<A>, shape: Shape) -> Result<()> {
        self.device().expect_same("function", &function.device)?;
        if shape.cluster > 1 && !function.is_for_sm_90 {
            return Err(Error::invalid(
                "cluster",
                shape.cluster,
                "1, without a GPU and PTX for sm_90",
            ));
        }
        for (argument, value, least, most) in [
            ("cluster", shape.cluster, 1, cluster::MAX_SIZE),
            ("grid", shape.grid, 1, i32::MAX as u32),
            ("block", shape.block, 1, 1024),
            ("shared_bytes", shape.shared_bytes, 0, Shape::MAX_SHARED_BYTES),
        ] {
            if !(least..=most).contains(&value) {
                return Err(Error::invalid(argument, value, format!("from {least} to {most}")));
            }
        }
        if !shape.grid.is_multiple_of(shape.cluster) {
            return Err(Error::invalid("grid", shape.grid, "a multiple of the cluster size"));
        }
        Ok(())
    }

    /// Enqueues a launch. If it is being captured, the graph will hold on to `uses`.
    ///
    /// # Safety
    /// As for [`launch`](Self::launch), and `function` is on this queue's device.
    #[inline]
    pub(crate) unsafe fn enqueue<A, U>(
        &self,
        function: &Function<A>,
        shape: Shape,
        args: &A,
        uses: impl FnOnce() -> U,
    ) -> Result<()>
    where
        A: Copy + Send + Sync + 'static,
        U: IntoIterator<Item = KeepAlive>,
    {
        let mut queue = self.lock()?;
        queue.keep_alive_in_any_graph(uses)?;
        // SAFETY: the caller has the same duties.
        unsafe { queue.launch(function, shape, args) }
    }
}

impl LockedQueue<'_> {
    /// # Safety
    /// As for [`Queue::launch`], and `function` is on the queue's device.
    #[inline]
    pub unsafe fn launch<A: Copy + Send + Sync + 'static>(
        &self,
        function: &Function<A>,
        shape: Shape,
        args: &A,
    ) -> Result<()> {
        let shape = shape.dependent(shape.dependent && function.is_for_sm_90);
        // SAFETY: the caller has the same duties.
        unsafe { self.stream().launch(&Bound { function, args }, shape) }
    }
}

struct Bound<'a, A> {
    function: &'a Function<A>,
    args: &'a A,
}

impl<A: Copy + Send + Sync + 'static> KernelCall for Bound<'_, A> {
    fn name(&self) -> &'static str {
        self.function.name
    }

    #[cfg(feature = "cuda")]
    fn for_driver(&self) -> (Symbol, *const std::ffi::c_void) {
        (self.function.symbol, std::ptr::from_ref(self.args).cast())
    }

    unsafe fn for_emulator(&self) -> Arc<dyn Fn(Thread<'_>) + Send + Sync> {
        let (run, args) = (self.function.run, *self.args);
        // SAFETY: the caller vouches for the arguments.
        Arc::new(move |t| unsafe { run(t, &args) })
    }
}

impl<A> Clone for Function<A> {
    fn clone(&self) -> Self {
        Self { device: self.device.clone(), ..*self }
    }
}

impl<A> fmt::Debug for Function<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Function")
            .field("name", &self.name)
            .field("device", &self.device)
            .finish_non_exhaustive()
    }
}
