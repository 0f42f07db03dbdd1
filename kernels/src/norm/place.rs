//! Which packs of a row are one thread's.

use super::Rows;
use crate::arch::target::{ALWAYS_HAS_CLUSTERS, opaque};
use crate::protocol::lamport::{SLOT_STRIDE, first_slot};
use crate::span::Window;
use crate::unroll::unroll;
use crate::{Global, Pack, Thread};

/// Whether the kernels for whole packs give each thread one column of `width` and no more.
///
/// They do where a cluster can take the place of further loads, or shared memory could not stage
/// more than one block's worth anyway. They are then built without those loops, which would add
/// half to the time of a small call on an H100.
pub const fn takes_one_load(width: u32, has_clusters: bool) -> bool {
    has_clusters || width >= 4
}

/// A thread takes one column of each row at each of its *loads*, and that column's packs `N` at a
/// time. With `FAST`, a column is just those `N`, and a launch without teams is staged.
#[derive(Clone, Copy)]
pub(super) struct Place<'a, const N: usize, const FAST: bool> {
    pub t: Thread<'a>,
    pub rows: &'a Rows,
    /// The packs in a column.
    pub width: u32,
    /// Absent where a cluster takes a row.
    pub team: Option<Team>,
}

/// Whole warps that take one row, in a block that takes several side by side.
#[derive(Clone, Copy)]
pub(super) struct Team {
    number: u32,
    count: u32,
    size: u32,
}

impl<'a, const N: usize, const FAST: bool> Place<'a, N, FAST> {
    #[inline(always)]
    pub fn new(t: Thread<'a>, rows: &'a Rows, width: u32) -> Self {
        Self { t, rows, width, team: None }
    }

    /// In a block that is whole teams, each of which covers a row with one load.
    #[inline(always)]
    pub fn in_teams(t: Thread<'a>, rows: &'a Rows) -> Self {
        let size = (rows.covered_packs / N as u32).max(1);
        let team = Team { number: t.index() / size, count: t.block_size() / size, size };
        Self { t, rows, width: N as u32, team: Some(team) }
    }

    /// The number of this thread's team, and the teams of the block.
    #[inline(always)]
    pub fn among_teams(self) -> (u32, u32) {
        self.team.map_or((0, 1), |team| (team.number, team.count))
    }

    /// This thread's index among those of the block that take its row, and their number.
    #[inline(always)]
    pub fn among_threads(self) -> (u32, u32) {
        match self.team {
            Some(Team { number, size, .. }) => (self.t.index() - number * size, size),
            None => (self.t.index(), self.t.block_size()),
        }
    }

    #[inline(always)]
    pub fn loads(self) -> u32 {
        if FAST && takes_one_load(N as u32, ALWAYS_HAS_CLUSTERS) { 1 } else { self.rows.loads }
    }

    /// Whether all of the thread's packs of a row stay in registers.
    #[inline(always)]
    pub fn is_single(self) -> bool {
        FAST && self.loads() == 1
    }

    #[inline(always)]
    pub fn is_staged(self) -> bool {
        FAST || self.rows.staged != 0
    }

    /// The first pack of each batch of a column.
    #[inline(always)]
    pub fn batches(self) -> impl Iterator<Item = u32> {
        (0..self.width.div_ceil(N as u32)).map(|batch| batch * N as u32)
    }

    /// The column at `load`, which may lie past the row's last.
    #[inline(always)]
    pub fn column(self, load: u32) -> u32 {
        let (index, threads) = self.among_threads();
        let block = if self.team.is_some() { 0 } else { self.t.block_in_cluster() };
        (block * self.loads() + load) * threads + index
    }

    #[inline(always)]
    pub fn has_column(self, load: u32) -> bool {
        self.column(load) < self.rows.columns
    }

    /// Where the first pack of that column lies in the row.
    #[inline(always)]
    pub fn first_pack(self, load: u32) -> u32 {
        first_slot(self.column(load).into(), self.width) as u32
    }

    /// [`first_pack`](Self::first_pack), for use in the loop over the rows. Hoisted out of that, each
    /// address that follows from it would take registers.
    #[inline(always)]
    pub fn fresh_index(self, load: u32) -> u32 {
        opaque(self.first_pack(load))
    }

    /// That column of one row of a buffer.
    #[inline(always)]
    pub fn window(self, buffer: Global<Pack>, row: u64, load: u32) -> Window {
        self.rows.window(buffer, row, self.first_pack(load))
    }

    /// With `FAST`, asks for the first load of a buffer's row to be brought into the cache.
    ///
    /// # Safety
    /// The launch meets the conditions of [`Rows`], and `buffer` is one of those.
    #[inline(always)]
    pub unsafe fn prefetch(self, buffer: Global<Pack>, row: u64) {
        let column = self.window(buffer, row, 0);
        unroll!(k < N => {
            let offset = k as u32 * SLOT_STRIDE;
            if FAST && column.reaches(offset) {
                // SAFETY: the row is whole packs, and holds this one.
                unsafe { self.t.prefetch_pack(column.start.at(offset.into())) };
            }
        });
    }
}
