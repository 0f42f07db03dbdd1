//! Many tensors, and the one flat buffer that holds them all.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use rankfold_kernels::Global;
use rankfold_kernels::float::FloatType;
use rankfold_kernels::local::train::int8;
use rankfold_kernels::local::train::map::ClipArgs;
use rankfold_kernels::local::train::reduce::{Form, Squares};
use rankfold_kernels::local::train::sources::Sources;
use rankfold_kernels::local::train::tiles::Flat;

use super::call::{Access, Call, Place};
use super::elementwise::{Factor, Way};
use super::list::{Tensor, TensorList, place_in_order};
use super::quantizer::Int8Kernels;
use super::stages::{Job, Stages};
use super::{Elementwise, Scalar, Update, debug_with_queue};
use crate::runtime::{Region, expect_len};
use crate::{Buffer, Element, Queue, Result, View, ViewMut};

/// A list of tensors, each with its place in a *bucket*: one flat buffer of any element type.
///
/// Every operation takes the same few launches however many tensors there are, and gives each block
/// 2048 elements at most. Between different types it rounds once; within one it copies bits.
/// Tensors whose addresses and offsets are multiples of four elements are fastest.
///
/// Like a [`Graph`](crate::Graph), a plan keeps its tensors' memory alive, and borrows nothing: go
/// on using the buffers as before. Its scratch is 28 bytes for each 2048 elements of a tensor or
/// part of that, and 24 for each tensor.
///
/// ```
/// use rankfold::train::BucketPlan;
/// use rankfold::{Device, Queue, bf16};
///
/// let queue = Queue::new(&Device::auto()?)?;
/// let mut tensors = [queue.upload(&[2.0f32, 4.0])?, queue.upload(&[6.0])?];
/// let mut plan = BucketPlan::new(&queue, &mut tensors)?;
/// let mut bucket = queue.zeros::<bf16>(plan.bucket_len())?;
/// plan.pack_scaled(&mut bucket, 0.5)?;
/// plan.unpack(&bucket)?;
/// assert_eq!(tensors[1].to_vec()?, [3.0]);
/// # Ok::<(), rankfold::Error>(())
/// ```
pub struct BucketPlan<T> {
    pub(super) list: Arc<TensorList>,
    /// What the latest exchange of these tensors, as gradients, tells an optimizer to leave out.
    pub(super) skips: Arc<Buffer<u32>>,
    /// For each tile.
    partials: Buffer<u64>,
    /// For each tensor.
    segments: Buffer<[u64; 2]>,
    factors: Buffer<f32>,
    elementwise: Elementwise,
    squares: Stages,
    int8: Int8Kernels,
    element: PhantomData<T>,
}

/// In place of the element type of a [plan whose tensors have several](BucketPlan::mixed).
#[derive(Debug)]
pub enum Mixed {}

/// A tensor of any element type. It converts from a `&mut Buffer` and a [`ViewMut`].
pub struct AnyTensor<'a> {
    region: Region<'a>,
    dtype: FloatType,
}

impl BucketPlan<Mixed> {
    /// [`new`](Self::new) for tensors of different element types, such as `bf16` matrices and `f32` norm weights.
    ///
    /// ```
    /// # use rankfold::{Device, Queue, bf16, train::BucketPlan};
    /// # let queue = Queue::new(&Device::auto()?)?;
    /// let (mut matrix, mut gains) = (queue.zeros::<bf16>(16)?, queue.zeros::<f32>(4)?);
    /// let plan = BucketPlan::mixed(&queue, [(&mut matrix).into(), (&mut gains).into()])?;
    /// assert_eq!(plan.bucket_len(), 20);
    /// # Ok::<(), rankfold::Error>(())
    /// ```
    pub fn mixed<'a>(
        queue: &Queue,
        tensors: impl IntoIterator<Item = AnyTensor<'a>>,
    ) -> Result<Self> {
        Self::dense(queue, collect(queue, tensors)?)
    }
}

impl<T: Element> BucketPlan<T> {
    /// Places up to 2^30 `tensors` back to back. They are disjoint, and any may be empty. Waits for
    /// the queue.
    pub fn new<'a>(
        queue: &Queue,
        tensors: impl IntoIterator<Item = impl Into<ViewMut<'a, T>>>,
    ) -> Result<Self> {
        Self::dense(queue, collect(queue, tensors.into_iter().map(|each| each.into().into()))?)
    }

    /// [`new`](Self::new) with an offset for each tensor, in elements. Their ranges are disjoint
    /// and lie within `bucket_len`. No operation touches the gaps.
    pub fn with_offsets<'a>(
        queue: &Queue,
        tensors: impl IntoIterator<Item = impl Into<ViewMut<'a, T>>>,
        offsets: &[usize],
        bucket_len: usize,
    ) -> Result<Self> {
        let mut tensors = collect(queue, tensors.into_iter().map(|each| each.into().into()))?;
        expect_len("offsets", offsets.len(), tensors.len())?;
        tensors.iter_mut().zip(offsets).for_each(|(tensor, &offset)| tensor.offset = offset);
        Self::of(queue, tensors, bucket_len)
    }
}

impl<T> BucketPlan<T> {
    /// The length that a bucket must have.
    pub fn bucket_len(&self) -> usize {
        self.list.bucket_len
    }

    /// Each tensor's place in a bucket.
    pub fn ranges(&self) -> impl ExactSizeIterator<Item = Range<usize>> {
        self.list.places()
    }

    /// Copies the tensors into `bucket`.
    pub fn pack<'b, B: Element>(&self, bucket: impl Into<ViewMut<'b, B>>) -> Result<()> {
        let (call, flat) = self.packing(bucket.into())?;
        // SAFETY: the call holds the tensors and a bucket of their length.
        unsafe { self.map(&call, Way::Into(flat), Factor::None) }
    }

    /// [`pack`](Self::pack), multiplied by `factor`.
    pub fn pack_scaled<'a, B: Element>(
        &self,
        bucket: impl Into<ViewMut<'a, B>>,
        factor: impl Into<Scalar<'a>>,
    ) -> Result<()> {
        let (mut call, flat) = self.packing(bucket.into())?;
        let factor = Factor::All(factor.into().add_to(&mut call, "factor")?);
        // SAFETY: as in `pack`.
        unsafe { self.map(&call, Way::Into(flat), factor) }
    }

    /// [`pack`](Self::pack), with each tensor multiplied by its own
    /// [`clip_factor`](Elementwise::clip_factor). `squares` is from
    /// [`sum_squares_each`](Self::sum_squares_each).
    pub fn pack_clipped<'b, 's, B: Element>(
        &mut self,
        bucket: impl Into<ViewMut<'b, B>>,
        squares: impl Into<View<'s, f64>>,
        limit: f32,
    ) -> Result<()> {
        let ((mut call, flat), len) = (self.packing(bucket.into())?, self.count());
        let (squares, factors) =
            (call.input("squares", squares.into(), len)?, call.scratch(&self.factors));
        let clip = ClipArgs { squares, norms: Global::new(0), factors, len: len as u64, limit };
        let factor = Factor::Each(factors, self.list.owners_from(0));
        // SAFETY: as in `pack`, and there is a sum and a factor for each tensor.
        unsafe {
            self.elementwise.clip(&call, clip)?;
            self.map(&call, Way::Into(flat), factor)
        }
    }

    /// Copies `bucket` into the tensors.
    pub fn unpack<'b, B: Element>(&mut self, bucket: impl Into<View<'b, B>>) -> Result<()> {
        let mut call = self.call(Access::Write)?;
        let flat = call.flat("bucket", bucket.into(), self.bucket_len(), Access::Read)?;
        // SAFETY: as in `pack`.
        unsafe { self.map(&call, Way::From(flat), Factor::None) }
    }

    /// Multiplies the tensors by `factor`, in place. With a clip factor, that clips them.
    pub fn scale<'f>(&mut self, factor: impl Into<Scalar<'f>>) -> Result<()> {
        let mut call = self.call(Access::Write)?;
        let factor = Factor::All(factor.into().add_to(&mut call, "factor")?);
        // SAFETY: the call holds the tensors and the factor.
        unsafe { self.map(&call, Way::InPlace, factor) }
    }

    /// Sums the squares of all tensors, in `f64`, into the one element of `result`. The order
    /// depends on the tensors' lengths alone.
    pub fn sum_squares<'r>(
        &mut self,
        result: impl Into<ViewMut<'r, f64>>,
        update: Update,
    ) -> Result<()> {
        let mut call = self.call(Access::Read)?;
        let result = call.output::<_, f64>("result", result.into(), 1)?;
        let job = Job::new(self.list.tiles(), call.scratch(&self.partials), result, update.form());
        // SAFETY: the call holds all of it, and there are no more runs than tiles.
        unsafe { self.squares.run(&call, job) }
    }

    /// [`sum_squares`](Self::sum_squares) with a result for each tensor.
    pub fn sum_squares_each<'r>(
        &mut self,
        results: impl Into<ViewMut<'r, f64>>,
        update: Update,
    ) -> Result<()> {
        let mut call = self.call(Access::Read)?;
        let results = call.output::<_, f64>("results", results.into(), self.count())?;
        let partials = call.scratch(&self.partials);
        let job = self.job_for_each(&mut call, partials, results, update.form());
        // SAFETY: the call holds all of it.
        unsafe { self.squares.run(&call, job) }
    }

    /// Encodes each tensor as [`Int8::Symmetric`](super::Int8::Symmetric) into its place in
    /// `bucket`, and into its one element of `magnitudes`.
    pub fn pack_int8<'b, 'm>(
        &mut self,
        bucket: impl Into<ViewMut<'b, i8>>,
        magnitudes: impl Into<ViewMut<'m, f32>>,
    ) -> Result<()> {
        self.encode_int8(bucket.into(), magnitudes.into(), None)
    }

    /// Decodes what [`pack_int8`](Self::pack_int8) gave into the tensors.
    pub fn unpack_int8<'b, 'm>(
        &mut self,
        bucket: impl Into<View<'b, i8>>,
        magnitudes: impl Into<View<'m, f32>>,
    ) -> Result<()> {
        // SAFETY: there is no other source.
        unsafe { self.decode_int8(bucket.into(), magnitudes.into(), Sources::ONE) }
    }

    pub(super) fn encode_int8(
        &mut self,
        bucket: ViewMut<'_, i8>,
        magnitudes: ViewMut<'_, f32>,
        residual: Option<ViewMut<'_, f32>>,
    ) -> Result<()> {
        let mut call = self.call(Access::Read)?;
        let args = self.int8_args(&mut call, bucket.0, magnitudes.0, Access::Write)?;
        let residual = call.optional_output("residual", residual, self.bucket_len())?;
        let partials = call.scratch(&self.partials);
        let job = self.job_for_each(&mut call, partials, args.parameters, Form::SYMMETRIC);
        // SAFETY: the call holds all of it, in the plan's lengths.
        unsafe { self.int8.encode(&call, job, int8::Args { residual, ..args }) }
    }

    /// # Safety
    /// The buffer that holds the two views also holds the other sources.
    pub(super) unsafe fn decode_int8(
        &mut self,
        bucket: View<'_, i8>,
        magnitudes: View<'_, f32>,
        sources: Sources,
    ) -> Result<()> {
        let mut call = self.call(Access::Write)?;
        let args = self.int8_args(&mut call, bucket, magnitudes, Access::Read)?;
        // SAFETY: the call holds all of it, in the plan's lengths.
        unsafe { self.int8.decode(&call, int8::Args { sources, ..args }) }
    }

    fn dense(queue: &Queue, mut tensors: Vec<Tensor>) -> Result<Self> {
        let bucket_len = place_in_order(&mut tensors, 0, 1);
        Self::of(queue, tensors, bucket_len)
    }

    /// The tensors are on `queue`, and numbered in order.
    pub(super) fn of(queue: &Queue, tensors: Vec<Tensor>, bucket_len: usize) -> Result<Self> {
        let list = TensorList::new(queue, tensors, bucket_len)?;
        let mut segments = vec![[0; 2]];
        for (&end, len) in list.firsts[1..].iter().zip(list.lens()) {
            segments.push([end.into(), segments[segments.len() - 1][1] + len as u64]);
        }
        Ok(Self {
            skips: Arc::new(queue.zeros(list.tensors.len() + 1)?),
            partials: queue.zeros(list.tiles().count as usize)?,
            segments: queue.upload(&segments)?,
            factors: queue.zeros(list.tensors.len())?,
            elementwise: Elementwise::new(queue)?,
            squares: Stages::load::<Squares>(queue.device())?,
            int8: Int8Kernels::load(queue.device())?,
            list: Arc::new(list),
            element: PhantomData,
        })
    }

    pub(super) fn count(&self) -> usize {
        self.list.tensors.len()
    }

    pub(super) fn call(&self, access: Access) -> Result<Call<'_>> {
        let mut call = Call::on(&self.list.queue);
        call.add("tensors", Place::List(&self.list), access)?;
        Ok(call)
    }

    fn packing<'a, B: Element>(&'a self, bucket: ViewMut<'a, B>) -> Result<(Call<'a>, Flat)> {
        let mut call = self.call(Access::Read)?;
        let flat = call.flat("bucket", bucket.0, self.bucket_len(), Access::Write)?;
        Ok((call, flat))
    }

    unsafe fn map(&self, call: &Call<'_>, way: Way, factor: Factor) -> Result<()> {
        // SAFETY: the caller vouches for the memory.
        unsafe { self.elementwise.map(call, self.list.tiles(), way, factor) }
    }

    pub(super) fn job_for_each<R>(
        &self,
        call: &mut Call<'_>,
        partials: Global<u64>,
        results: Global<R>,
        form: Form,
    ) -> Job {
        Job::new(self.list.tiles(), partials, results, form)
            .for_each(call.scratch(&self.segments), self.count())
    }

    fn int8_args<'a>(
        &self,
        call: &mut Call<'a>,
        bucket: View<'a, i8>,
        magnitudes: View<'a, f32>,
        access: Access,
    ) -> Result<int8::Args> {
        Ok(int8::Args {
            tiles: self.list.tiles(),
            owners: self.list.owners_from(0),
            codes: call.sized("bucket", bucket, self.bucket_len(), access)?,
            parameters: call.sized("magnitudes", magnitudes, self.count(), access)?,
            residual: Global::new(0),
            sources: Sources::ONE,
            is_affine: 0,
        })
    }
}

debug_with_queue!(BucketPlan<T>, list.queue);

impl<'a, T: Element> From<ViewMut<'a, T>> for AnyTensor<'a> {
    fn from(view: ViewMut<'a, T>) -> Self {
        Self { region: view.0.region, dtype: T::DTYPE }
    }
}

impl<'a, T: Element> From<&'a mut Buffer<T>> for AnyTensor<'a> {
    fn from(buffer: &'a mut Buffer<T>) -> Self {
        ViewMut::from(buffer).into()
    }
}

impl std::fmt::Debug for AnyTensor<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "AnyTensor({} bytes of {:?})", self.region.bytes, self.dtype)
    }
}

fn collect<'a>(
    queue: &Queue,
    tensors: impl IntoIterator<Item = AnyTensor<'a>>,
) -> Result<Vec<Tensor>> {
    let tensor = |(number, AnyTensor { region, dtype })| {
        queue.expect_same("tensors", region.queue)?;
        let (address, len) = (region.address, region.bytes / dtype.bytes());
        Ok(Tensor { address, len, offset: 0, dtype, number, _owner: region.keep_alive() })
    };
    tensors.into_iter().enumerate().map(tensor).collect()
}
