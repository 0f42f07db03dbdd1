//! Tensors with their places in a bucket, cut into tiles.

use std::ops::Range;

use rankfold_kernels::Global;
use rankfold_kernels::float::FloatType;
use rankfold_kernels::local::train::tiles::{TILE_LEN, Tiles, table_row};

use super::call::MAX_LEN;
use crate::backend::KeepAlive;
use crate::{Buffer, Error, Queue, Result};

/// With [`MAX_LEN`], this keeps the tiles within a grid.
const MAX_TENSORS: usize = 1 << 30;

/// It keeps the tensors alive. They are disjoint, and so are their places.
pub(super) struct TensorList {
    pub queue: Queue,
    pub tensors: Vec<Tensor>,
    pub bucket_len: usize,
    /// Each tensor's first tile, and then the number of all.
    pub firsts: Vec<u32>,
    /// The tensors that have elements, by address.
    memory: Vec<Range<u64>>,
    table: Buffer<[u64; 2]>,
    /// The [number](Tensor::number) of each tile's tensor.
    owners: Buffer<u32>,
}

#[derive(Clone)]
pub(super) struct Tensor {
    pub address: u64,
    pub len: usize,
    pub offset: usize,
    pub dtype: FloatType,
    /// Its place in the list, or that of the model's tensor that it is a piece of.
    pub number: usize,
    /// Absent for the caller's own memory.
    pub _owner: Option<KeepAlive>,
}

impl TensorList {
    /// The tensors are on `queue`, for which this waits.
    pub fn new(queue: &Queue, tensors: Vec<Tensor>, bucket_len: usize) -> Result<Self> {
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
        let sorted = |argument, range: fn(&Tensor) -> Range<u64>| {
            sort_disjoint(tensors.iter().map(range)).map_err(|(a, b)| {
                Error::invalid(
                    argument,
                    format!("such that tensors {a} and {b} overlap"),
                    "disjoint",
                )
            })
        };
        sorted("offsets", |each| each.offset as u64..(each.offset + each.len) as u64)?;
        let memory = sorted("tensors", |each| each.address..each.address_of(each.len))?;

        let (mut rows, mut owners, mut firsts) = (Vec::new(), Vec::new(), vec![0]);
        for tensor in &tensors {
            let Tensor { len, offset, dtype, number, .. } = *tensor;
            for at in (0..len).step_by(TILE_LEN as usize) {
                let len = (len - at).min(TILE_LEN as usize) as u32;
                rows.push(table_row(tensor.address_of(at), (offset + at) as u64, len, dtype));
                owners.push(number as u32);
            }
            firsts.push(rows.len() as u32);
        }
        let (table, owners) = (queue.upload(&rows)?, queue.upload(&owners)?);
        Ok(Self { queue: queue.clone(), tensors, bucket_len, firsts, memory, table, owners })
    }

    /// The type of all its tensors, or else `f32`, which holds any value of theirs.
    pub fn common_type(&self) -> FloatType {
        let types = self.tensors.iter().map(|tensor| tensor.dtype);
        types.reduce(|a, b| if a == b { a } else { FloatType::F32 }).unwrap_or(FloatType::F32)
    }

    /// Those of the tiles from this tensor on.
    pub fn owners_from(&self, tensor: usize) -> Global<u32> {
        Global::new(self.owners.address()).at(self.firsts[tensor].into())
    }

    pub fn tiles(&self) -> Tiles {
        self.tiles_of(0..self.tensors.len())
    }

    pub fn tiles_of(&self, tensors: Range<usize>) -> Tiles {
        let (first, end) = (self.firsts[tensors.start], self.firsts[tensors.end]);
        let table = Global::new(self.table.address()).at(first.into());
        Tiles { table, start: 0, len: 0, count: end - first, dtype: FloatType::F32 }
    }

    pub fn lens(&self) -> impl ExactSizeIterator<Item = usize> {
        self.tensors.iter().map(|tensor| tensor.len)
    }

    /// The tensors' ranges in the bucket.
    pub fn places(&self) -> impl ExactSizeIterator<Item = Range<usize>> {
        self.tensors.iter().map(|tensor| tensor.offset..tensor.offset + tensor.len)
    }

    /// Checks that the list named `argument` has tensors as long as these.
    pub fn expect_alike(&self, argument: &'static str, other: &Self) -> Result<()> {
        difference(other.lens(), self.lens()).map_or(Ok(()), |(actual, expected)| {
            Err(Error::invalid(
                argument,
                format!("a list with {actual}"),
                format!("one with {expected}"),
            ))
        })
    }

    pub fn overlaps(&self, bytes: &Range<u64>) -> bool {
        let next = self.memory.partition_point(|tensor| tensor.end <= bytes.start);
        !bytes.is_empty() && self.memory.get(next).is_some_and(|tensor| tensor.start < bytes.end)
    }

    pub fn overlaps_list(&self, other: &Self) -> bool {
        other.memory.iter().any(|bytes| self.overlaps(bytes))
    }
}

impl Tensor {
    pub fn address_of(&self, element: usize) -> u64 {
        self.address + (element * self.dtype.bytes()) as u64
    }
}

/// Places the tensors one after another from `start` on, and returns where they end. Each that has
/// elements lies a multiple of `alignment` past `start`.
pub(super) fn place_in_order(tensors: &mut [Tensor], start: usize, alignment: usize) -> usize {
    let len = tensors.iter_mut().fold(0usize, |end, tensor| {
        let at =
            if tensor.len == 0 { end } else { end.div_ceil(alignment).saturating_mul(alignment) };
        tensor.offset = start.saturating_add(at);
        at.saturating_add(tensor.len)
    });
    start.saturating_add(len)
}

/// Says how the lengths of `theirs` differ from `ours`, if they do: what each has.
pub(super) fn difference(
    theirs: impl ExactSizeIterator<Item = usize>,
    ours: impl ExactSizeIterator<Item = usize>,
) -> Option<(String, String)> {
    if theirs.len() != ours.len() {
        return Some((format!("{} tensors", theirs.len()), format!("{} tensors", ours.len())));
    }
    let (number, lens) = theirs.zip(ours).enumerate().find(|(_, (a, b))| a != b)?;
    Some((format!("{} elements in tensor {number}", lens.0), format!("{} elements", lens.1)))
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
