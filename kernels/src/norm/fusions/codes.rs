//! The FP8 output: where a pack's codes and its scale go.

use crate::float::FloatType;
use crate::norm::Rows;
use crate::protocol::device_comm::DeviceComm;
use crate::protocol::launch::poison_all;
use crate::span::{Span, store_bytes};
use crate::{Global, Pack, Thread};

/// The values that share a scale under [`Scaling::Groups`].
pub const GROUP_LEN: u32 = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Scaling {
    /// There are no codes.
    None,
    Static,
    Token,
    /// A row is whole groups.
    Groups,
}

/// A launch is sound if `codes` has a byte for each value of the output, and is aligned to 8 bytes
/// for a `FAST` kernel; a static scale is live; and other `scales` hold every place that the strides
/// give.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Codes {
    /// Its address and size may be odd.
    pub codes: Span,
    /// Empty for a static scale.
    pub scales: Span,
    pub static_scale: Global<f32>,
    /// The scales from one row to the next, and from one group to the next.
    pub row_stride: u64,
    pub group_stride: u64,
    pub scaling: Scaling,
    /// Non-zero if the scales of groups are raised to powers of two.
    pub is_power_of_two: u32,
}

impl Codes {
    #[inline(always)]
    pub(super) fn exist(&self) -> bool {
        self.scaling != Scaling::None
    }

    /// Whether pack `index` is the first of those that share a scale which the call writes.
    #[inline(always)]
    pub(super) fn has_scale_at(&self, rows: &Rows, index: u32) -> bool {
        let starts_group = first_value(rows.dtype, index).is_multiple_of(GROUP_LEN);
        ((self.scaling == Scaling::Token) & (index == 0))
            | ((self.scaling == Scaling::Groups) & starts_group)
    }

    /// Stores the codes of pack `index` of a row, as far as those exist.
    ///
    /// # Safety
    /// The launch meets the conditions of `Codes`, and no other thread stores these.
    #[inline(always)]
    pub(super) unsafe fn store<const FAST: bool>(
        &self,
        t: Thread<'_>,
        rows: &Rows,
        row: u64,
        index: u32,
        [low, high]: [u32; 2],
    ) {
        let (hidden, first) = (hidden(rows), first_value(rows.dtype, index));
        if (row >= rows.count) | (first >= hidden) {
            return;
        }
        let place = self.codes.start.cast::<u8>().at(row * u64::from(hidden) + u64::from(first));
        let count = (hidden - first).min(rows.dtype.per_pack() as u32);
        // SAFETY: the codes lie in the row, and the wide store is aligned.
        unsafe {
            if FAST || (count == 8) & place.address().is_multiple_of(8) {
                t.store(place.cast(), u64::from(low) | u64::from(high) << 32);
            } else {
                store_bytes(t, place, count, Pack([low, high, 0, 0]));
            }
        }
    }

    /// Stores the scale of pack `index` of a row, if the pack exists and [has
    /// one](Self::has_scale_at).
    ///
    /// # Safety
    /// As for [`store`](Self::store).
    #[inline(always)]
    pub(super) unsafe fn store_scale(
        &self,
        t: Thread<'_>,
        rows: &Rows,
        row: u64,
        index: u32,
        scale: f32,
    ) {
        let first = first_value(rows.dtype, index);
        if (row < rows.count) & (first < hidden(rows)) & self.has_scale_at(rows, index) {
            let place = row * self.row_stride + u64::from(first / GROUP_LEN) * self.group_stride;
            // SAFETY: the row and the group exist.
            unsafe { t.store(self.scales.start.cast().at(place), scale) };
        }
    }

    /// Sets every bit of the codes and the scales, which makes them NaN.
    ///
    /// # Safety
    /// They are live, and one whole warp makes this call.
    #[inline(always)]
    pub(super) unsafe fn poison(&self, t: Thread<'_>) {
        // SAFETY: the caller has the same duties.
        unsafe { poison_all(t, [self.codes, self.scales]) }
    }

    /// The same for them and the call's other outputs.
    ///
    /// # Safety
    /// As there.
    #[inline(always)]
    pub(super) unsafe fn poison_call(&self, t: Thread<'_>, comm: &DeviceComm) {
        let [output, residual] = comm.call.outputs;
        // SAFETY: the caller has the same duties.
        unsafe { poison_all(t, [output, residual, self.codes, self.scales]) }
    }
}

#[inline(always)]
fn hidden(rows: &Rows) -> u32 {
    if rows.dtype == FloatType::F32 { rows.row_bytes / 4 } else { rows.row_bytes / 2 }
}

#[inline(always)]
fn first_value(dtype: FloatType, index: u32) -> u32 {
    index * dtype.per_pack() as u32
}
