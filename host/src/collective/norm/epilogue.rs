//! What becomes of the summed rows: the arguments of the residual add and RMSNorm, and their
//! checks.

use rankfold_kernels::Global;
use rankfold_kernels::float::FloatType;
use rankfold_kernels::norm::Rows;
use rankfold_kernels::protocol::chunks::Chunks;
use rankfold_kernels::protocol::signature::{Field, Signature};

use crate::plan::norm::{self, Geometry};
use crate::runtime::{Region, expect_len};
use crate::{Error, Queue, Result};

/// The longest row.
const MAX_HIDDEN: usize = 1 << 17;

/// The buffers have the type of the call's data.
#[derive(Clone, Copy)]
pub(crate) struct Epilogue<'a> {
    pub residual: Region<'a>,
    pub new_residual: Region<'a>,
    pub weight: Region<'a>,
    pub bias: Option<Region<'a>>,
    pub hidden: usize,
    pub epsilon: f32,
    /// -0 if there is none.
    pub weight_offset: f32,
}

/// Some rows of a call that has passed its checks.
#[derive(Clone, Copy)]
pub(super) struct Batch {
    /// Its geometry is not filled in.
    rows: Rows,
    /// Whether every row of every buffer is whole, aligned packs.
    pub is_whole: bool,
}

impl<'a> Epilogue<'a> {
    pub(super) fn check(
        &self,
        queue: &Queue,
        input: Region<'_>,
        output: Region<'_>,
        dtype: FloatType,
    ) -> Result<()> {
        let (hidden, len) = (self.hidden, input.bytes / dtype.bytes());
        self.check_parameters("input", len)?;
        let [residual, new_residual, weight, bias] = self.regions();
        let buffers = [
            ("input", input, len),
            ("output", output, len),
            ("residual", residual, len),
            ("new residual", new_residual, len),
            ("weight", weight, hidden),
            ("bias", bias, hidden),
        ];
        for (name, region, expected) in buffers {
            queue.expect_same(name, region.queue)?;
            expect_len(name, region.bytes / dtype.bytes(), expected)?;
        }
        check_overlaps(buffers.map(|(name, region, _)| (name, region)))
    }

    /// Checks all but the buffers. The one of this name has `len` values.
    pub(super) fn check_parameters(&self, name: &'static str, len: usize) -> Result<()> {
        let Self { hidden, epsilon, weight_offset, .. } = *self;
        check_hidden(hidden)?;
        check_constants(("epsilon", epsilon), ("weight_offset", weight_offset))?;
        check_whole_rows(name, len, hidden)
    }

    /// Adds the parameters that all ranks must share.
    pub(super) fn add_to(&self, signature: Signature) -> Signature {
        // An offset of 0 equals none.
        let offset = (self.weight_offset + 0.0).to_bits();
        signature
            .with(Field::HIDDEN, self.hidden as u32)
            .with(Field::BIAS, self.bias.is_some().into())
            .with(Field::EPSILON, self.epsilon.to_bits())
            .with(Field::OFFSET, offset)
            .with(Field::OFFSET_SIGN, offset >> 31)
    }

    /// All rows. The arguments have passed [`check`](Self::check).
    pub(super) fn batch(&self, input: Region<'_>, output: Region<'_>, dtype: FloatType) -> Batch {
        let (start, row_bytes) =
            (|region: Region<'_>| region.span().start, self.hidden * dtype.bytes());
        let rows = Rows {
            input: start(input),
            output: start(output),
            residual: start(self.residual),
            new_residual: start(self.new_residual),
            weight: start(self.weight),
            bias: self.bias.map_or(Global::new(0), start),
            count: (output.bytes / row_bytes) as u64,
            chunks: Chunks { total: 0, each: 0 },
            row_bytes: row_bytes as u32,
            columns: 0,
            loads: 0,
            covered_packs: 0,
            staged: 0,
            hidden: self.hidden as f32,
            epsilon: self.epsilon,
            weight_offset: self.weight_offset,
            dtype,
        };
        let is_whole = |region: &Region<'_>| region.span().is_whole();
        Batch { rows, is_whole: [input, output].iter().chain(&self.regions()).all(is_whole) }
    }

    /// The weight stands in for a missing bias.
    pub(super) fn regions(&self) -> [Region<'a>; 4] {
        [self.residual, self.new_residual, self.weight, self.bias.unwrap_or(self.weight)]
    }
}

impl Batch {
    pub fn row_count(self) -> u64 {
        self.rows.count
    }

    pub fn row_bytes(self) -> u32 {
        self.rows.row_bytes
    }

    /// Whether the kernels for a decoding step take its type and its epilogue.
    pub fn suits_small(self) -> bool {
        self.rows.dtype == FloatType::Bf16 && self.rows.bias.is_null()
    }

    /// The batch that normalises the output in place, after a plain all-reduce into it.
    pub fn in_place(self) -> Self {
        Self { rows: Rows { input: self.rows.output, ..self.rows }, ..self }
    }

    /// The rows before the last `count`, and those, or all if there are fewer.
    pub fn split_off_last(self, count: u64) -> (Self, Self) {
        let (mut front, mut back, before) = (self, self, self.rows.count.saturating_sub(count));
        (front.rows.count, back.rows.count) = (before, self.rows.count - before);
        let Rows { input, output, residual, new_residual, .. } = &mut back.rows;
        for buffer in [input, output, residual, new_residual] {
            *buffer = buffer.cast::<u8>().at(before * u64::from(self.rows.row_bytes)).cast();
        }
        (front, back)
    }

    /// The arguments of a kernel that needs no geometry.
    pub fn bare_rows(self) -> Rows {
        self.rows
    }

    /// The kernel's arguments.
    pub fn rows(self, chunks: Chunks, width: u32, geometry: Geometry) -> Rows {
        let columns = norm::columns(self.rows.row_bytes, width);
        let Geometry { loads, covered_packs, staged, .. } = geometry;
        Rows { chunks, columns, loads, covered_packs, staged: staged.into(), ..self.rows }
    }
}

pub(super) fn check_hidden(hidden: usize) -> Result<()> {
    match hidden {
        1..=MAX_HIDDEN => Ok(()),
        _ => Err(Error::invalid("hidden", hidden, format!("from 1 to {MAX_HIDDEN}"))),
    }
}

/// `hidden` is not 0.
pub(super) fn check_whole_rows(name: &'static str, len: usize, hidden: usize) -> Result<()> {
    if len.is_multiple_of(hidden) {
        return Ok(());
    }
    Err(Error::invalid(name, format!("{len} values long"), format!("whole rows of {hidden}")))
}

/// Checks a norm's epsilon and weight offset, each with its name.
pub(super) fn check_constants(
    epsilon: (&'static str, f32),
    offset: (&'static str, f32),
) -> Result<()> {
    if !(epsilon.1.is_normal() && epsilon.1 > 0.0) {
        return Err(Error::invalid(
            epsilon.0,
            format!("{:?}", epsilon.1),
            "a positive normal number",
        ));
    }
    if offset.1.is_finite() { Ok(()) } else { Err(Error::invalid(offset.0, offset.1, "finite")) }
}

/// An output may be exactly its own input, which stands before it. It must be clear of all others.
fn check_overlaps(named: [(&'static str, Region<'_>); 6]) -> Result<()> {
    for written in [1, 3] {
        let (second, output) = named[written];
        for (other, (first, region)) in named.into_iter().enumerate() {
            let overlaps = match other + 1 == written {
                true => region.overlaps_in_part(output),
                false => other != written && region.overlaps(output),
            };
            if overlaps {
                return Err(Error::Overlap { first, second });
            }
        }
    }
    Ok(())
}
