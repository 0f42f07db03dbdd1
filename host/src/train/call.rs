//! Checking the buffers of one operation, and launching its kernels.

use std::sync::{Arc, MutexGuard};

use bytemuck::Pod;
use rankfold_kernels::Global;
use rankfold_kernels::local::train::tiles::{Flat, TILE_LEN, Tiles};
use rankfold_kernels::local::train::{Skips, Statuses};

use super::list::TensorList;
use crate::backend::KeepAlive;
use crate::runtime::{Region, expect_len};
use crate::{Buffer, Element, Error, Function, Queue, Result, Shape, View, ViewMut};

/// A grid has a block for each tile.
pub(super) const MAX_LEN: usize = 1 << 40;

/// The operands that have passed their checks: all are on the queue, and none that is written
/// overlaps another. So they are live for as long as any launch here runs, replays included.
pub(super) struct Call<'a> {
    queue: &'a Queue,
    operands: Vec<Operand<'a>>,
    scratch: Vec<KeepAlive>,
    /// A graph of the same operation would share its scratch.
    _operation: MutexGuard<'a, ()>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Access {
    Read,
    Write,
}

#[derive(Clone, Copy)]
pub(super) enum Place<'a> {
    Buffer(Region<'a>),
    List(&'a Arc<TensorList>),
}

struct Operand<'a> {
    name: &'static str,
    place: Place<'a>,
    access: Access,
}

impl<'a> Call<'a> {
    pub fn on(queue: &'a Queue) -> Self {
        Self {
            queue,
            operands: Vec::new(),
            scratch: Vec::new(),
            _operation: queue.lock_operation(),
        }
    }

    pub fn add(&mut self, name: &'static str, place: Place<'a>, access: Access) -> Result<()> {
        self.queue.expect_same(name, place.queue())?;
        let conflicts = |other: &&Operand<'_>| {
            [access, other.access].contains(&Access::Write) && place.overlaps(other.place)
        };
        if let Some(other) = self.operands.iter().find(conflicts) {
            return Err(Error::Overlap { first: other.name, second: name });
        }
        self.operands.push(Operand { name, place, access });
        Ok(())
    }

    /// Adds a buffer that must have `len` elements.
    pub fn sized<T: Pod, U>(
        &mut self,
        name: &'static str,
        view: View<'a, T>,
        len: usize,
        access: Access,
    ) -> Result<Global<U>> {
        self.add(name, Place::Buffer(view.region), access)?;
        expect_len(name, view.len(), len)?;
        Ok(Global::new(view.region.address))
    }

    pub fn input<T: Pod, U>(
        &mut self,
        name: &'static str,
        view: View<'a, T>,
        len: usize,
    ) -> Result<Global<U>> {
        self.sized(name, view, len, Access::Read)
    }

    pub fn output<T: Pod, U>(
        &mut self,
        name: &'static str,
        view: ViewMut<'a, T>,
        len: usize,
    ) -> Result<Global<U>> {
        self.sized(name, view.0, len, Access::Write)
    }

    /// An [`output`](Self::output), or else the address 0.
    pub fn optional_output<T: Pod>(
        &mut self,
        name: &'static str,
        view: Option<ViewMut<'a, T>>,
        len: usize,
    ) -> Result<Global<T>> {
        view.map_or(Ok(Global::new(0)), |view| self.output(name, view, len))
    }

    /// Adds a buffer of `len` elements that has a place for each tile.
    pub fn flat<T: Element>(
        &mut self,
        name: &'static str,
        view: View<'a, T>,
        len: usize,
        access: Access,
    ) -> Result<Flat> {
        Ok(Flat { start: self.sized::<T, T>(name, view, len, access)?.address(), dtype: T::DTYPE })
    }

    /// Adds a buffer of up to `max_len` elements, and cuts it into tiles.
    pub fn tiles<T: Element>(
        &mut self,
        name: &'static str,
        view: View<'a, T>,
        max_len: usize,
        access: Access,
    ) -> Result<Tiles> {
        let len = view.len();
        if len > max_len {
            return Err(Error::invalid(
                name,
                format!("{len} long"),
                format!("{max_len} long at most"),
            ));
        }
        let Flat { start, dtype } = self.flat(name, view, len, access)?;
        Ok(Tiles { table: Global::new(0), start, len: len as u64, count: tile_count(len), dtype })
    }

    /// Adds a buffer of the queue that no caller can name.
    pub fn scratch<T, U>(&mut self, buffer: &Buffer<T>) -> Global<U> {
        self.scratch.push(Arc::clone(&buffer.allocation) as KeepAlive);
        Global::new(buffer.allocation.address)
    }

    /// Adds a plan's [`skips`](super::BucketPlan::skips).
    pub fn skips(&mut self, words: &Buffer<u32>) -> Skips {
        Skips { words: self.scratch(words), tensors: words.len() as u32 - 1 }
    }

    /// The list of the status words of the queue's communicators, which lives as long as the queue.
    pub fn statuses(&self) -> Result<Statuses> {
        Ok(Statuses(Global::new(self.queue.watched_statuses()?)))
    }

    /// Enqueues a kernel, unless its grid is empty.
    ///
    /// # Safety
    /// `function` is on the queue's device, and `args` and `shape` meet its conditions, given the
    /// operands and the scratch of this call.
    pub unsafe fn launch<A: Copy + Send + Sync + 'static>(
        &self,
        function: &Function<A>,
        shape: Shape,
        args: &A,
    ) -> Result<()> {
        if shape.grid == 0 {
            return Ok(());
        }
        // Blocks that started early behind a collective could keep the peer that it waits for from
        // becoming resident.
        let dependent = self.queue.state().watched.is_empty();
        let uses = || {
            let operands = self.operands.iter().filter_map(|operand| operand.place.keep_alive());
            operands.chain(self.scratch.iter().cloned())
        };
        // SAFETY: the caller has the same duties.
        unsafe { self.queue.enqueue(function, shape.dependent(dependent), args, uses) }
    }
}

impl Place<'_> {
    fn queue(&self) -> &Queue {
        match self {
            Self::Buffer(region) => region.queue,
            Self::List(list) => &list.queue,
        }
    }

    fn keep_alive(self) -> Option<KeepAlive> {
        match self {
            Self::Buffer(region) => region.keep_alive(),
            Self::List(list) => Some(Arc::clone(list) as KeepAlive),
        }
    }

    fn overlaps(self, other: Self) -> bool {
        match (self, other) {
            (Self::Buffer(a), Self::Buffer(b)) => a.overlaps(b),
            (Self::List(a), Self::List(b)) => a.overlaps_list(b),
            (Self::List(list), Self::Buffer(region)) | (Self::Buffer(region), Self::List(list)) => {
                list.overlaps(&(region.address..region.address + region.bytes as u64))
            }
        }
    }
}

/// `len` is [`MAX_LEN`] at most.
pub(super) fn tile_count(len: usize) -> u32 {
    len.div_ceil(TILE_LEN as usize) as u32
}

pub(super) fn check_max_len(max_len: usize, limit: usize) -> Result<()> {
    if max_len > limit {
        Err(Error::invalid("max_len", max_len, format!("{limit} at most")))
    } else {
        Ok(())
    }
}
