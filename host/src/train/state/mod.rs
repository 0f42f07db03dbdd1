//! Saved state: which of a model a rank holds, and how it finds that in the files of any world.
//!
//! A model's elements are numbered through all its tensors, back to back.

mod format;

use std::ops::Range;

pub(super) use format::{File, Format};

use super::list::TensorList;
use crate::{Error, Result};

/// The part of a model that one rank has state for.
pub(super) struct Extent {
    /// Of the model's tensors.
    pub lens: Vec<usize>,
    pub rank: usize,
    pub world: usize,
    /// In the model's order.
    pub pieces: Vec<Piece>,
    /// Of an array of the state.
    pub array_len: usize,
}

pub(super) struct Piece {
    /// Its first element in the model.
    pub start: usize,
    /// In an array of the state.
    pub place: Range<usize>,
}

impl Extent {
    /// All of the list's tensors, laid out as its bucket, on a rank of its own.
    pub fn whole(list: &TensorList) -> Self {
        let mut end = 0;
        let piece = |place: Range<usize>| {
            end += place.len();
            Piece { start: end - place.len(), place }
        };
        let (lens, pieces) = (list.lens().collect(), list.places().map(piece).collect());
        Self { lens, rank: 0, world: 1, pieces, array_len: list.bucket_len }
    }

    /// Its elements, in as few ranges as can be.
    pub fn ranges(&self) -> Vec<Range<usize>> {
        merged(self.pieces.iter().map(|piece| piece.start..piece.start + piece.place.len()))
    }

    /// This rank's array with that `number`, from whichever of the files have its elements.
    pub fn gather(&self, files: &[File<'_>], number: usize) -> Vec<f32> {
        let mut array = vec![0.0; self.array_len];
        for file in files {
            let Some(mut rest) = file.arrays[number] else { continue };
            for range in &file.ranges {
                let bytes = rest.split_off(..4 * range.len()).expect("the size was checked");
                let first = self
                    .pieces
                    .partition_point(|piece| piece.start + piece.place.len() <= range.start);
                for Piece { start, place } in
                    self.pieces[first..].iter().take_while(|piece| piece.start < range.end)
                {
                    let (from, to) = (range.start.max(*start), range.end.min(start + place.len()));
                    let values = &mut array[place.start + from - start..][..to - from];
                    bytemuck::cast_slice_mut(values)
                        .copy_from_slice(&bytes[4 * (from - range.start)..][..4 * (to - from)]);
                }
            }
        }
        array
    }
}

/// Checks that the files are this rank's own shard, or else have the whole model once.
pub(super) fn expect_shards(files: &[File<'_>], extent: &Extent) -> Result<()> {
    if let [file] = files
        && file.place == Some((extent.rank as u64, extent.world as u64))
    {
        return match file.ranges == extent.ranges() {
            true => Ok(()),
            false => Err(bad_state(
                "its shard is of other buckets: give all ranks' files to `restore_all`",
            )),
        };
    }
    expect_all_ranks(files, extent)?;
    let mut ranges = Vec::from_iter(files.iter().flat_map(|file| file.ranges.iter().cloned()));
    ranges.sort_by_key(|range| range.start);
    let whole = merged(std::iter::once(0..extent.lens.iter().sum()));
    if merged(ranges) != whole || files.iter().any(|file| file.steps != files[0].steps) {
        return Err(bad_state("the shards are not of one run and step"));
    }
    Ok(())
}

/// The residual for a rank, from its own file or from those of all ranks of any world.
///
/// In another world each rank gets the mean of them, since that is what the average gradient still lacks.
pub(super) fn residual_from(
    files: &[File<'_>],
    extent: &Extent,
    are_of_all: bool,
) -> Result<Vec<f32>> {
    if files.iter().any(|file| file.ranges != extent.ranges()) {
        return Err(bad_state("it has only a part of the model"));
    }
    let of_file = |number: usize| extent.gather(&files[number..=number], 0);
    if !are_of_all {
        return match files[0]
            .place
            .filter(|&place| place != (extent.rank as u64, extent.world as u64))
        {
            Some(place) => Err(foreign(place, extent)),
            None => Ok(of_file(0)),
        };
    }
    let by_rank = expect_all_ranks(files, extent)?;
    if files.len() == extent.world {
        return Ok(of_file(by_rank[extent.rank]));
    }
    let mut sums = vec![0.0; extent.array_len];
    for number in by_rank {
        sums.iter_mut().zip(of_file(number)).for_each(|(sum, value)| *sum += f64::from(value));
    }
    Ok(sums.into_iter().map(|sum| (sum / files.len() as f64) as f32).collect())
}

/// Checks that there is a file of each rank of one world, and gives their numbers by rank. Those of
/// version 1 count as being in the order of their ranks.
fn expect_all_ranks(files: &[File<'_>], extent: &Extent) -> Result<Vec<usize>> {
    let (count, mut by_rank) = (files.len() as u64, vec![None; files.len()]);
    for (number, file) in files.iter().enumerate() {
        let (rank, world) = file.place.unwrap_or((number as u64, count));
        if count == 1 && (rank, world) != (0, 1) {
            return Err(foreign((rank, world), extent));
        }
        if world != count || rank >= count {
            return Err(bad_state(format!(
                "file {number} is of rank {rank} of {world}, but there are {count} files"
            )));
        }
        if let Some(other) = by_rank[rank as usize].replace(number) {
            return Err(bad_state(format!("files {other} and {number} are both of rank {rank}")));
        }
    }
    Ok(by_rank.into_iter().flatten().collect())
}

fn foreign((rank, world): (u64, u64), extent: &Extent) -> Error {
    bad_state(format!(
        "it is of rank {rank} of {world}, and this is rank {} of {}: give all ranks' files to `restore_all`",
        extent.rank, extent.world
    ))
}

/// Joins ranges that touch, and drops those that are empty.
fn merged(ranges: impl IntoIterator<Item = Range<usize>>) -> Vec<Range<usize>> {
    let mut merged = Vec::<Range<usize>>::new();
    for range in ranges.into_iter().filter(|range| !range.is_empty()) {
        match merged.last_mut() {
            Some(last) if last.end == range.start => last.end = range.end,
            _ => merged.push(range),
        }
    }
    merged
}

pub(super) fn bad_state(cause: impl Into<String>) -> Error {
    Error::BadState { cause: cause.into() }
}
