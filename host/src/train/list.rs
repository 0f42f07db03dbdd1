//! Tensors with their places in a bucket, cut into tiles.

use std::ops::Range;

use rankfold_kernels::Global;
use rankfold_kernels::float::FloatType;
use rankfold_kernels::local::train::tiles::{TILE_LEN, Tiles, table_row};

use super::call::{MAX_LEN, tile_count};
use crate::backend::KeepAlive;
use crate::{Buffer, Error, Queue, Result};

/// With [`MAX_LEN`], this keeps the tiles within a grid.
const MAX_TENSORS: usize = 1 << 30;

/// It keeps the tensors alive. They are disjoint, and so are their places.
pub(super) struct TensorList {
    pub queue: Queue,
    pub dtype: FloatType,
    pub tensors: Vec<Tensor>,
    pub bucket_len: usize,
    /// Each tensor's first tile, and then the number of all.
    pub firsts: Vec<u32>,
    /// The tensors that have elements, by address.
    memory: Vec<Range<u64>>,
    table: Buffer<[u64; 2]>,
}

#[derive(Clone)]
pub(super) struct Tensor {
    pub address: u64,
    pub len: usize,
    pub offset: usize,
    /// Absent for the caller's own memory.
    pub _owner: Option<KeepAlive>,
}

impl TensorList {
    /// The tensors are on `queue`, for which this waits.
    pub fn new(
        queue: &Queue,
        dtype: FloatType,
        tensors: Vec<Tensor>,
        bucket_len: usize,
    ) -> Result<Self> {
        if tensors.len() > MAX_TENSORS {
            return Err(Error::invalid(
                "tensors",
                format!("{} many", tensors.len()),
                "2^30 at most",
            ));
        }
        if bucket_len > MAX_LEN {
            return Err(Error::invalid("bucket_len", bucket_len, "2^40 at most"));
        }
        for (number, &Tensor { offset, len, .. }) in tensors.iter().enumerate() {
            if offset.checked_add(len).is_none_or(|end| end > bucket_len) {
                let actual = format!("{offset} for tensor {number}, of {len} elements");
                return Err(Error::invalid(
                    "offsets",
                    actual,
                    format!("within a bucket of {bucket_len}"),
                ));
            }
        }
        let size = dtype.bytes() as u64;
        let sorted = |argument, start: fn(&Tensor) -> u64, size: u64| {
            let ranges =
                tensors.iter().map(|each| start(each)..start(each) + size * each.len as u64);
            sort_disjoint(ranges).map_err(|(a, b)| {
                Error::invalid(
                    argument,
                    format!("such that tensors {a} and {b} overlap"),
                    "disjoint",
                )
            })
        };
        sorted("offsets", |tensor| tensor.offset as u64, 1)?;
        let memory = sorted("tensors", |tensor| tensor.address, size)?;

        let (mut rows, mut firsts) = (Vec::new(), vec![0]);
        for &Tensor { address, len, offset, .. } in &tensors {
            rows.extend((0..u64::from(tile_count(len))).map(|tile| {
                let at = tile * u64::from(TILE_LEN);
                let len = (len as u64 - at).min(TILE_LEN.into()) as u32;
                table_row(address + at * size, offset as u64 + at, len)
            }));
            firsts.push(rows.len() as u32);
        }
        let table = queue.upload(&rows)?;
        Ok(Self { queue: queue.clone(), dtype, tensors, bucket_len, firsts, memory, table })
    }

    pub fn tiles(&self) -> Tiles {
        self.tiles_of(0..self.tensors.len())
    }

    pub fn tiles_of(&self, tensors: Range<usize>) -> Tiles {
        let (first, end) = (self.firsts[tensors.start], self.firsts[tensors.end]);
        let table = Global::new(self.table.address()).at(first.into());
        Tiles { table, start: 0, len: 0, count: end - first, dtype: self.dtype }
    }

    pub fn lens(&self) -> impl ExactSizeIterator<Item = usize> {
        self.tensors.iter().map(|tensor| tensor.len)
    }

    /// The tensors' ranges in the bucket.
    pub fn places(&self) -> impl ExactSizeIterator<Item = Range<usize>> {
        self.tensors.iter().map(|tensor| tensor.offset..tensor.offset + tensor.len)
    }

    /// Says how tensors of these lengths differ from the list's, if they do.
    pub fn difference(
        &self,
        lens: impl ExactSizeIterator<Item = usize>,
    ) -> Option<(String, String)> {
        if lens.len() != self.tensors.len() {
            return Some((
                format!("{} tensors", lens.len()),
                format!("{} tensors", self.tensors.len()),
            ));
        }
        let (number, lens) = lens.zip(self.lens()).enumerate().find(|(_, (a, b))| a != b)?;
        Some((format!("{} elements in tensor {number}", lens.0), format!("{} elements", lens.1)))
    }

    pub fn overlaps(&self, bytes: &Range<u64>) -> bool {
        let next = self.memory.partition_point(|tensor| tensor.end <= bytes.start);
        !bytes.is_empty() && self.memory.get(next).is_some_and(|tensor| tensor.start < bytes.end)
    }

    pub fn overlaps_list(&self, other: &Self) -> bool {
        other.memory.iter().any(|bytes| self.overlaps(bytes))
    }
}

/// Places the tensors back to back from `start` on, and returns where they end.
pub(super) fn place_densely(tensors: &mut [Tensor], start: usize) -> usize {
    tensors.iter_mut().fold(start, |offset, tensor| {
        tensor.offset = offset;
        offset.saturating_add(tensor.len)
    })
}

/// The ranges that are not empty, in order, or else the numbers of two that overlap.
fn sort_disjoint(
    ranges: impl Iterator<Item = Range<u64>>,
) -> Result<Vec<Range<u64>>, (usize, usize)> {
    let mut ranges: Vec<_> = ranges.enumerate().filter(|(_, range)| !range.is_empty()).collect();
    ranges.sort_by_key(|(_, range)| range.start);
    match ranges.array_windows().find(|[(_, a), (_, b)]| a.end > b.start) {
        Some(&[(a, _), (b, _)]) => Err((a.min(b), a.max(b))),
        None => Ok(ranges.into_iter().map(|(_, range)| range).collect()),
    }
}
