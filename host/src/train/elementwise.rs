//! Scaling and converting a buffer, and the factor that clips a norm.

use rankfold_kernels::Global;
use rankfold_kernels::local::train;
use rankfold_kernels::local::train::map::{self, ClipArgs};
use rankfold_kernels::local::train::tiles::{BLOCK, Flat, Tiles};

use super::call::{Access, Call, MAX_LEN};
use super::scalar::check_from_zero;
use super::{Scalar, debug_with_queue};
use crate::{Element, Error, Function, InOut, Queue, Result, Shape, View, ViewMut};

/// Operations that treat each element alone, loaded for one queue.
///
/// They compute in `f32` and round once, to nearest with ties to even. Overflow gives infinity, and
/// subnormals are kept.
///
/// ```
/// use rankfold::train::Elementwise;
/// use rankfold::{Device, Queue, f16};
///
/// let queue = Queue::new(&Device::auto()?)?;
/// let ops = Elementwise::new(&queue)?;
/// let (mut wide, mut narrow) = (queue.upload(&[1.0f32, 1e6])?, queue.zeros::<f16>(2)?);
/// ops.scale(&mut wide, 0.5)?;
/// ops.convert(&wide, &mut narrow)?;
/// assert_eq!(narrow.to_vec()?, [f16::from_f32(0.5), f16::INFINITY]);
/// # Ok::<(), rankfold::Error>(())
/// ```
pub struct Elementwise {
    queue: Queue,
    map: Function<map::Args>,
    clip: Function<ClipArgs>,
}

/// Where a launch takes the tiles' elements from, and where it puts them.
#[derive(Clone, Copy)]
pub(super) enum Way {
    Into(Flat),
    From(Flat),
    InPlace,
}

#[derive(Clone, Copy)]
pub(super) enum Factor {
    None,
    All(train::Scalar),
    /// The factors, and each tile's tensor.
    Each(Global<f32>, Global<u32>),
}

impl Elementwise {
    /// Loads the kernels.
    pub fn new(queue: &Queue) -> Result<Self> {
        let device = queue.device();
        Ok(Self {
            queue: queue.clone(),
            map: device.load_embedded::<map::Map>()?,
            clip: device.load_embedded::<map::Clip>()?,
        })
    }

    /// Multiplies by `factor`, in place or from an input into an equally long output.
    pub fn scale<'a, T: Element>(
        &self,
        values: impl Into<InOut<'a, T>>,
        factor: impl Into<Scalar<'a>>,
    ) -> Result<()> {
        let ((input, output), mut call) = (values.into().views(), Call::on(&self.queue));
        let tiles = call.tiles("output", output, MAX_LEN, Access::Write)?;
        let way = if input.region.is(output.region) {
            Way::InPlace
        } else {
            Way::From(call.flat("input", input, output.len(), Access::Read)?)
        };
        let factor = Factor::All(factor.into().add_to(&mut call, "factor")?);
        // SAFETY: the call holds all of it, and the lengths agree.
        unsafe { self.map(&call, tiles, way, factor) }
    }

    /// Converts into an equally long `output` of any element type. The same type copies the bits.
    pub fn convert<'i, 'o, S: Element, T: Element>(
        &self,
        input: impl Into<View<'i, S>>,
        output: impl Into<ViewMut<'o, T>>,
    ) -> Result<()> {
        let (input, mut call) = (input.into(), Call::on(&self.queue));
        let tiles = call.tiles("input", input, MAX_LEN, Access::Read)?;
        let output = call.flat("output", output.into().0, input.len(), Access::Write)?;
        // SAFETY: the call holds both, and the lengths agree.
        unsafe { self.map(&call, tiles, Way::Into(output), Factor::None) }
    }

    /// From a sum of `squares`, gives the `norm`, which is `√(squares + 1e-12)`, and the `factor`
    /// that brings it within `limit`: NaN if the norm is not finite, `limit / norm` if it is
    /// larger, and exactly 1 otherwise.
    ///
    /// The buffers are equally long, and usually 1. `limit` is 0 or more. Infinity clips nothing,
    /// but still makes an optimizer skip a gradient that is not finite.
    pub fn clip_factor<'s, 'n, 'f>(
        &self,
        squares: impl Into<View<'s, f64>>,
        limit: f32,
        norm: impl Into<ViewMut<'n, f32>>,
        factor: impl Into<ViewMut<'f, f32>>,
    ) -> Result<()> {
        let (squares, mut call) = (squares.into(), Call::on(&self.queue));
        let len = squares.len();
        if len > u32::MAX as usize {
            return Err(Error::invalid("squares", format!("{len} long"), "under 2^32 long"));
        }
        let squares = call.input("squares", squares, len)?;
        let norms = call.output("norm", norm.into(), len)?;
        let factors = call.output("factor", factor.into(), len)?;
        // SAFETY: the call holds all three, and they are that long.
        unsafe { self.clip(&call, ClipArgs { squares, norms, factors, len: len as u64, limit }) }
    }

    /// Checks the limit.
    ///
    /// # Safety
    /// The call is on this queue and holds the arrays, which meet the conditions of `ClipArgs`.
    pub(super) unsafe fn clip(&self, call: &Call<'_>, args: ClipArgs) -> Result<()> {
        check_from_zero("limit", args.limit)?;
        let shape =
            Shape::new(args.len.div_ceil(BLOCK.into()) as u32, args.len.min(BLOCK.into()) as u32);
        // SAFETY: the caller has the same duties.
        unsafe { call.launch(&self.clip, shape, &ClipArgs { limit: args.limit.abs(), ..args }) }
    }

    /// # Safety
    /// The call is on this queue. All memory is live and meets the conditions of `map::Args`.
    pub(super) unsafe fn map(
        &self,
        call: &Call<'_>,
        tiles: Tiles,
        way: Way,
        factor: Factor,
    ) -> Result<()> {
        let flat = match way {
            Way::Into(flat) | Way::From(flat) => flat,
            Way::InPlace => Flat { start: 0, dtype: tiles.dtype },
        };
        let scales = !matches!(factor, Factor::None);
        let (factor, owners) = match factor {
            Factor::None => (train::Scalar::ONE, Global::new(0)),
            Factor::All(factor) => (factor, Global::new(0)),
            Factor::Each(address, owners) => (train::Scalar { address, value: 0.0 }, owners),
        };
        let args = map::Args {
            tiles,
            flat,
            factor,
            owners,
            reads_flat: matches!(way, Way::From(_)).into(),
            writes_flat: matches!(way, Way::Into(_)).into(),
            scales: scales.into(),
        };
        // SAFETY: the caller has the same duties.
        unsafe { call.launch(&self.map, Shape::new(tiles.count, BLOCK), &args) }
    }
}

debug_with_queue!(Elementwise, queue);
