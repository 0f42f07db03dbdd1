//! The safetensors files of saved state, as `docs/training.md` describes them.

use std::collections::HashMap;
use std::ops::Range;

use bytemuck::cast_slice;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use super::{Extent, bad_state};
use crate::train::list::difference;
use crate::{Buffer, Result};

const VERSION: u32 = 2;

/// The one key of a file's metadata. With more, their order would change from run to run.
const KEY: &str = "rankfold";

/// A kind of state: counts, and arrays with an `f32` for each element of some of a model.
#[derive(Clone, Copy)]
pub(in crate::train) struct Format {
    pub kind: &'static str,
    pub arrays: &'static [&'static str],
    /// Every file has the first so many. One that is absent stands for zeros.
    pub needed: usize,
}

/// A file that is whole, and is for the model.
pub(in crate::train) struct File<'s> {
    /// The rank that wrote it, and the number of ranks. Version 1 does not say.
    pub place: Option<(u64, u64)>,
    pub steps: Vec<u64>,
    /// The model's elements that the arrays have, back to back. They ascend, and are disjoint.
    pub ranges: Vec<Range<usize>>,
    pub arrays: Vec<Option<&'s [u8]>>,
}

impl Format {
    /// There is an entry for each of the format's arrays, laid out as the extent says.
    pub fn save(
        self,
        extent: &Extent,
        steps: &[u64],
        buffers: &[Option<&Buffer<f32>>],
    ) -> Result<Vec<u8>> {
        let lens = Vec::from_iter(extent.lens.iter().map(|&len| len as u64));
        let ranges =
            extent.ranges().into_iter().flat_map(|range| [range.start as u64, range.end as u64]);
        let (place, ranges) = ([extent.rank as u64, extent.world as u64], Vec::from_iter(ranges));
        let mut arrays = Vec::new();
        for (&name, buffer) in self.arrays.iter().zip(buffers) {
            let Some(buffer) = buffer else { continue };
            let bucket = buffer.to_vec()?;
            arrays.push((
                name,
                Vec::from_iter(extent.pieces.iter().map(|piece| &bucket[piece.place.clone()]))
                    .concat(),
            ));
        }
        let words =
            [("lengths", &lens[..]), ("steps", steps), ("place", &place), ("ranges", &ranges)];
        let mut parts =
            Vec::from_iter(words.map(|(name, words)| (name, Dtype::U64, cast_slice(words))));
        parts.extend(arrays.iter().map(|(name, array)| (*name, Dtype::F32, cast_slice(array))));
        let checksum = checksum(parts.iter().map(|part| part.2)).to_le_bytes();
        parts.push(("crc32", Dtype::U32, &checksum));
        let tensors = parts.into_iter().map(|(name, dtype, bytes)| {
            let shape = vec![8 * bytes.len() / dtype.bitsize()];
            (name, TensorView::new(dtype, shape, bytes).expect("the shape is that of the bytes"))
        });
        let metadata = HashMap::from([(KEY.into(), format!("{} {VERSION}", self.kind))]);
        Ok(safetensors::serialize(tensors, Some(metadata)).expect("the header is small and valid"))
    }

    /// Gives at least one file. Each is for tensors of these `lens`, and has that many `counts` of steps.
    pub fn parse_all<'s>(
        self,
        saved: &[&'s [u8]],
        lens: &[usize],
        counts: usize,
    ) -> Result<Vec<File<'s>>> {
        if saved.is_empty() {
            return Err(bad_state("there is no file"));
        }
        let parse = |(number, bytes): (usize, &&'s [u8])| {
            self.parse(bytes, lens, counts).map_err(|cause| match saved.len() {
                1 => bad_state(cause),
                _ => bad_state(format!("of file {number}: {cause}")),
            })
        };
        saved.iter().enumerate().map(parse).collect()
    }

    fn parse<'s>(self, saved: &'s [u8], lens: &[usize], counts: usize) -> Result<File<'s>, String> {
        let unreadable = |error| format!("it is not a whole safetensors file ({error})");
        let (_, header) = SafeTensors::read_metadata(saved).map_err(unreadable)?;
        let label = header.metadata().as_ref().and_then(|metadata| metadata.get(KEY));
        let (kind, version) =
            label.and_then(|label| label.split_once(' ')).ok_or("rankfold did not write it")?;
        if kind != self.kind {
            return Err(format!("it is of the kind {kind:?}, and not {:?}", self.kind));
        }
        let Ok(version @ 1..=VERSION) = version.parse() else {
            return Err(format!(
                "its format version is {version:?}, but this release reads 1 to {VERSION}"
            ));
        };
        let (file, mut covered) =
            (SafeTensors::deserialize(saved).map_err(unreadable)?, Vec::new());
        let misshapen = |name: &str| format!("its `{name}` is missing or misshapen");
        let mut part = |name: &str, dtype, len: Option<usize>| {
            let fits = |tensor: &TensorView<'_>| {
                tensor.dtype() == dtype && len.is_none_or(|len| tensor.shape() == [len])
            };
            let tensor = file.tensor(name).ok().filter(fits).ok_or_else(|| misshapen(name))?;
            Ok::<_, String>(*covered.push_mut(tensor.data()))
        };
        let mut words = |name, len| part(name, Dtype::U64, len).map(words_of);

        let (theirs, total) = (words("lengths", None)?, lens.iter().sum::<usize>());
        if let Some((theirs, ours)) =
            difference(theirs.iter().map(|&len| len as usize), lens.iter().copied())
        {
            return Err(format!("it has {theirs}, but there are {ours} here"));
        }
        let (steps, place, bounds) = if version == 1 {
            // Every tensor has taken every step, and the file has the whole model.
            (words("steps", Some(1))?.repeat(counts), None, vec![0, total as u64])
        } else {
            let (steps, place) = (words("steps", Some(counts))?, words("place", Some(2))?);
            (steps, Some((place[0], place[1])), words("ranges", None)?)
        };
        if bounds.len() % 2 == 1 || !bounds.is_sorted() || bounds.last() > Some(&(total as u64)) {
            return Err(misshapen("ranges"));
        }
        let ranges = bounds.chunks(2).map(|pair| pair[0] as usize..pair[1] as usize);
        let ranges = Vec::from_iter(ranges.filter(|range| !range.is_empty()));
        let len = ranges.iter().map(Range::len).sum::<usize>();
        let array = |(number, name): (usize, &&str)| {
            (number < self.needed || file.tensor(name).is_ok())
                .then(|| part(name, Dtype::F32, Some(len)))
                .transpose()
        };
        let arrays = self.arrays.iter().enumerate().map(array).collect::<Result<_, _>>()?;
        let stored = part("crc32", Dtype::U32, Some(1))?;
        covered.pop();
        if stored != checksum(covered).to_le_bytes() {
            return Err("it is damaged: its checksum is wrong".into());
        }
        Ok(File { place, steps, ranges, arrays })
    }
}

fn checksum<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    parts.into_iter().for_each(|part| hasher.update(part));
    hasher.finalize()
}

/// A file may lie at any address.
fn words_of(bytes: &[u8]) -> Vec<u64> {
    bytes.chunks_exact(8).map(bytemuck::pod_read_unaligned).collect()
}
