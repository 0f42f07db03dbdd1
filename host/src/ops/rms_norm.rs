//! What a residual add and RMSNorm is given, and the checks on it.

use rankfold_kernels::Global;
use rankfold_kernels::comm::pieces::Pieces;
use rankfold_kernels::ops::norm::Rows;

use super::norm_plan::{self, Plan};
use crate::queue::Kept;
use crate::view::{Region, expect_len};
use crate::{Element, Error, InOut, Queue, Result, View};

/// The longest row.
const MAX_HIDDEN: usize = 1 << 17;

/// The parameters of a residual add and RMSNorm over rows of `hidden` values.
///
/// With `x` the input (after the all-reduce, if there is one) and each step rounded to `T` where
/// shown, a row gives:
///
/// ```text
/// residual' = T(x + residual)            with a bias, x is T(x + bias)
/// output    = T(residual' · ρ · weight)  ρ = 1 / sqrt(mean(residual'²) + epsilon)
/// ```
///
/// A row's bits depend on its values alone: not on the batch, the algorithm, the rank or the GPU. A
/// row of zeros gives zeros, and one whose sum of squares is not finite gives NaN throughout.
///
/// The weights have the type of the data:
///
/// ```compile_fail
/// # use rankfold::{Device, Queue, RmsNorm, bf16};
/// # let queue = Queue::new(&Device::emulator()).unwrap();
/// let weight = queue.zeros::<f32>(8).unwrap();
/// let norm = RmsNorm::<bf16>::new(8, &weight, 1e-5);
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct RmsNorm<'a, T> {
    hidden: usize,
    weight: View<'a, T>,
    bias: Option<View<'a, T>>,
    epsilon: f32,
    weight_offset: f32,
}

impl<'a, T: Element> RmsNorm<'a, T> {
    /// `hidden` is from 1 to 131,072, `weight` has that many values, and `epsilon` is a positive
    /// normal number. The call that uses the parameters checks that.
    pub fn new(hidden: usize, weight: impl Into<View<'a, T>>, epsilon: f32) -> Self {
        Self { hidden, weight: weight.into(), bias: None, epsilon, weight_offset: -0.0 }
    }

    /// Adds `hidden` values to each row of the input first.
    pub fn bias(self, bias: impl Into<View<'a, T>>) -> Self {
        Self { bias: Some(bias.into()), ..self }
    }

    /// Adds a finite number to each weight, in `f32`. Gemma uses 1.
    pub fn weight_offset(self, weight_offset: f32) -> Self {
        Self { weight_offset, ..self }
    }
}

/// The arguments of one call, checked, and without their type.
#[derive(Clone, Copy)]
pub(super) struct NormCall<'a> {
    /// Its geometry is not filled in.
    rows: Rows,
    /// The input, the output, the residual, the new residual, the weight and the bias.
    regions: [Region<'a>; 6],
}

impl<'a> NormCall<'a> {
    pub fn check<T: Element>(
        queue: &Queue,
        values: InOut<'a, T>,
        residual: InOut<'a, T>,
        norm: &RmsNorm<'a, T>,
    ) -> Result<Self> {
        let RmsNorm { hidden, weight, bias, epsilon, weight_offset } = *norm;
        if !(1..=MAX_HIDDEN).contains(&hidden) {
            return Err(Error::invalid("hidden", hidden, format!("from 1 to {MAX_HIDDEN}")));
        }
        if !(epsilon.is_normal() && epsilon > 0.0) {
            return Err(Error::invalid(
                "epsilon",
                format!("{epsilon:?}"),
                "a positive normal number",
            ));
        }
        if !weight_offset.is_finite() {
            return Err(Error::invalid("weight_offset", weight_offset, "finite"));
        }
        let ((input, output), (residual, new_residual)) = (values.views(), residual.views());
        let len = input.len();
        if !len.is_multiple_of(hidden) {
            let (actual, expected) =
                (format!("{len} values long"), format!("whole rows of {hidden}"));
            return Err(Error::invalid("input", actual, expected));
        }
        let views = [
            ("input", input, len),
            ("output", output, len),
            ("residual", residual, len),
            ("new residual", new_residual, len),
            ("weight", weight, hidden),
            ("bias", bias.unwrap_or(weight), hidden),
        ];
        for (name, view, expected) in views {
            queue.expect_same(name, view.region.queue)?;
            expect_len(name, view.len(), expected)?;
        }
        let named = views.map(|(name, view, _)| (name, view.region));
        check_overlaps(named)?;

        let regions = named.map(|(_, region)| region);
        let [input, output, residual, new_residual, weight, bias_start] =
            regions.map(|region| Global::new(region.address));
        let rows = Rows {
            input,
            output,
            residual,
            new_residual,
            weight,
            bias: bias.map_or(Global::new(0), |_| bias_start),
            count: (len / hidden) as u64,
            pieces: Pieces { total: 0, each: 0, parity: 0 },
            row_bytes: (hidden * size_of::<T>()) as u32,
            columns: 0,
            loads: 0,
            covered_packs: 0,
            staged: 0,
            hidden: hidden as f32,
            epsilon,
            weight_offset,
            dtype: T::DTYPE,
        };
        Ok(Self { rows, regions })
    }

    pub fn row_count(&self) -> u64 {
        self.rows.count
    }

    pub fn row_bytes(&self) -> u32 {
        self.rows.row_bytes
    }

    /// Of the input.
    pub fn bytes(&self) -> usize {
        self.rows.count as usize * self.rows.row_bytes as usize
    }

    /// Whether every row of every buffer is whole, aligned packs.
    pub fn is_whole(&self) -> bool {
        self.regions.iter().all(|region| region.span().is_whole())
    }

    /// The input and the output, and the call that normalises the output in place.
    pub fn after_all_reduce(mut self) -> (Region<'a>, Region<'a>, Self) {
        let [input, output, ..] = self.regions;
        (self.rows.input, self.regions[0]) = (self.rows.output, output);
        (input, output, self)
    }

    /// The calls for the first `count` rows, and for the rest.
    pub fn split_at(self, count: u64) -> (Self, Self) {
        let (mut front, mut back) = (self, self);
        (front.rows.count, back.rows.count) = (count, self.rows.count - count);
        let Rows { input, output, residual, new_residual, .. } = &mut back.rows;
        for buffer in [input, output, residual, new_residual] {
            *buffer = buffer.cast::<u8>().at(count * u64::from(self.rows.row_bytes)).cast();
        }
        (front, back)
    }

    /// The kernel's arguments.
    pub fn rows(&self, pieces: Pieces, width: u32, plan: Plan, staged: bool) -> Rows {
        let columns = norm_plan::columns(self.rows.row_bytes, width);
        let Plan { loads, covered_packs, .. } = plan;
        Rows { pieces, columns, loads, covered_packs, staged: staged.into(), ..self.rows }
    }

    /// What a graph must keep in order to replay the call.
    pub fn kept(&self) -> impl Iterator<Item = Kept> + use<'a> {
        self.regions.into_iter().filter_map(Region::kept)
    }
}

/// An output may be exactly its own input. It must be clear of everything else.
fn check_overlaps(named: [(&'static str, Region<'_>); 6]) -> Result<()> {
    for written in [1, 3] {
        let (second, output) = named[written];
        for (other, (first, region)) in named.into_iter().enumerate().filter(|&(i, _)| i != written)
        {
            let is_own_input = other + 1 == written;
            if if is_own_input { region.overlaps_in_part(output) } else { region.overlaps(output) }
            {
                return Err(Error::Overlap { first, second });
            }
        }
    }
    Ok(())
}
