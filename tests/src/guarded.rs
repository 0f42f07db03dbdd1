//! Views with guard values on either side, which no call may touch.

use bytemuck::Pod;
use rankfold::{Buffer, Communicator, Queue, View, ViewMut};

use crate::script::{Registered, Step};

/// Elements on each side. A multiple of any pack.
const GUARD: usize = 16;
const GUARD_BYTE: u8 = 0x5A;

/// Which of a call's buffers one is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// What it reads.
    Input,
    /// What it writes.
    Output,
}

/// A view between guards. It starts out full of the guards' bytes.
pub struct Guarded<T> {
    buffer: Buffer<T>,
    start: usize,
    len: usize,
}

impl<T: Pod> Guarded<T> {
    /// Aligned if `misalignment` is 0, and on about half of the ranks otherwise. `salt` tells a
    /// rank's buffers apart.
    pub fn new(comm: &Communicator, len: usize, misalignment: u8, salt: u64) -> Self {
        let seed = u64::from(misalignment) | salt << 8 | (comm.rank() as u64) << 16;
        let mut rng = fastrand::Rng::with_seed(seed);
        let offset = if misalignment > 0 && rng.bool() { rng.usize(1..8) } else { 0 };
        Self::at(comm.queue(), len, offset)
    }

    /// Misaligned and registered as `step` says. Where that registers any buffer, the ranks agree
    /// on which views are misaligned, though not on how far.
    pub fn of_step(comm: &Communicator, step: Step, len: usize, side: Side) -> Self {
        let is_registered = match step.registered {
            Registered::Neither => return Self::new(comm, len, step.misalignment, side as u64),
            Registered::Input => step.in_place || side == Side::Input,
            Registered::Output => step.in_place || side == Side::Output,
            Registered::Both => true,
        };
        let is_spared = !step.in_place && step.misalignment % 3 == side as u8;
        let offset = match step.misalignment {
            0 => 0,
            _ if is_spared => 0,
            seed => 1 + (usize::from(seed) + comm.rank()) % 3,
        };
        if is_registered {
            Self::registered(comm, len, offset)
        } else {
            Self::at(comm.queue(), len, offset)
        }
    }

    /// Starts `offset` elements past a multiple of 16 bytes.
    pub fn at(queue: &Queue, len: usize, offset: usize) -> Self {
        let start = GUARD + offset;
        Self { buffer: queue.upload(&guards(start + len + GUARD)).unwrap(), start, len }
    }

    /// As [`at`](Self::at), in a registered buffer.
    pub fn registered(comm: &Communicator, len: usize, offset: usize) -> Self {
        let start = GUARD + offset;
        let mut buffer = comm.registered_zeros(start + len + GUARD).unwrap();
        buffer.write(&guards(buffer.len())).unwrap();
        Self { buffer, start, len }
    }

    /// The device address of the view.
    pub fn address(&self) -> u64 {
        self.buffer.address() + (self.start * size_of::<T>()) as u64
    }

    /// What is between the guards.
    pub fn view(&self) -> View<'_, T> {
        self.buffer.slice(self.start..self.start + self.len).unwrap()
    }

    /// The same, to write to.
    pub fn view_mut(&mut self) -> ViewMut<'_, T> {
        self.buffer.slice_mut(self.start..self.start + self.len).unwrap()
    }

    /// Replaces all of the view.
    pub fn write(&mut self, values: &[T]) {
        self.view_mut().write(values).unwrap();
    }

    /// Waits, and checks the guards too.
    pub fn read(&self) -> Vec<T> {
        let mut all = self.buffer.to_vec().unwrap();
        let inside = all.drain(self.start..self.start + self.len).collect();
        let guards: &[u8] = bytemuck::cast_slice(&all);
        assert!(guards.iter().all(|&byte| byte == GUARD_BYTE), "a guard was written");
        inside
    }

    /// Waits, and says whether every bit of these elements is set.
    pub fn is_poisoned(&self, elements: std::ops::Range<usize>) -> bool {
        bytemuck::cast_slice::<T, u8>(&self.read()[elements]).iter().all(|&byte| byte == u8::MAX)
    }

    /// Waits, and says whether the view still holds what it started out with.
    pub fn is_untouched(&self) -> bool {
        bytemuck::cast_slice::<T, u8>(&self.read()).iter().all(|&byte| byte == GUARD_BYTE)
    }
}

fn guards<T: Pod>(len: usize) -> Vec<T> {
    vec![bytemuck::pod_read_unaligned(&vec![GUARD_BYTE; size_of::<T>()]); len]
}
