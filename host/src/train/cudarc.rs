//! Exchanging gradients through a rank of the cudarc layer.

use std::ops::{Deref, DerefMut};

use super::{
    AnyTensor, BucketPlan, GradientSync, GradientSyncBuilder, OptimizerSettings, Scalar,
    ShardedOptimizer,
};
use crate::cudarc::{Comm, Tensor};
use crate::{Element, Result, ViewMut};

/// A [`GradientSync`] or a [`ShardedOptimizer`] together with its [`Comm`]. It has all their methods, and
/// those that need a communicator use that one. None of those is allowed within a group.
///
/// ```no_run
/// use rankfold::cudarc::{Comm, Tensor};
/// use rankfold::train::{AdamW, BucketPlan, GradientSync};
///
/// # fn train(comm: Comm) -> Result<(), Box<dyn std::error::Error>> {
/// let (stream, queue) = (comm.stream(), comm.queue()?);
/// let mut weights = Tensor::new(&comm, stream.clone_htod(&[1.0f32, 1.0])?)?;
/// let mut grads = Tensor::new(&comm, stream.alloc_zeros::<f32>(2)?)?;
/// let gradients = BucketPlan::new(queue, [&mut grads])?;
/// let mut sync = comm.gradient_sync(&GradientSync::builder(), &gradients)?;
/// let mut adamw = AdamW::builder().build(&BucketPlan::new(queue, [&mut weights])?)?;
///
/// stream.memcpy_htod(&[3.0f32, -4.0], &mut *grads.lend()?)?; // your backward pass
/// sync.finish()?;
/// adamw.step(&gradients, 1e-3)?;
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct OnComm<S> {
    inner: S,
    comm: Comm,
}

impl Comm {
    /// [`GradientSyncBuilder::build`] for this rank. To overlap the exchanges with the backward pass, make the
    /// gradients on a handle for [another stream](Self::on).
    pub fn gradient_sync<T>(
        &self,
        settings: &GradientSyncBuilder,
        gradients: &BucketPlan<T>,
    ) -> Result<OnComm<GradientSync>> {
        Ok(OnComm {
            inner: self.with_communicator(|comm| settings.build(comm, gradients))?,
            comm: self.handle(),
        })
    }

    /// [`GradientSyncBuilder::build_sharded`] in the same way.
    pub fn sharded_optimizer<P, G>(
        &self,
        settings: &GradientSyncBuilder,
        parameters: &BucketPlan<P>,
        gradients: &BucketPlan<G>,
        optimizer: impl Into<OptimizerSettings>,
    ) -> Result<OnComm<ShardedOptimizer>> {
        let inner = self.with_communicator(|comm| {
            settings.build_sharded(comm, parameters, gradients, optimizer)
        })?;
        Ok(OnComm { inner, comm: self.handle() })
    }
}

impl OnComm<GradientSync> {
    /// See [`GradientSync::ready`].
    pub fn ready(&mut self, tensor: usize) -> Result<()> {
        self.comm.with_communicator(|comm| self.inner.ready(comm, tensor))
    }

    /// See [`GradientSync::finish`].
    pub fn finish(&mut self) -> Result<()> {
        self.comm.with_communicator(|comm| self.inner.finish(comm))
    }

    /// See [`GradientSync::abandon`].
    pub fn abandon(&mut self) -> Result<()> {
        self.comm.with_communicator(|comm| self.inner.abandon(comm))
    }
}

impl OnComm<ShardedOptimizer> {
    /// See [`ShardedOptimizer::ready`].
    pub fn ready(&mut self, tensor: usize) -> Result<()> {
        self.comm.with_communicator(|comm| self.inner.ready(comm, tensor))
    }

    /// See [`ShardedOptimizer::step`].
    pub fn step<'a>(&mut self, learning_rate: impl Into<Scalar<'a>>, max_norm: f32) -> Result<()> {
        self.comm.with_communicator(|comm| self.inner.step(comm, learning_rate, max_norm))
    }

    /// See [`ShardedOptimizer::abandon`].
    pub fn abandon(&mut self) -> Result<()> {
        self.comm.with_communicator(|comm| self.inner.abandon(comm))
    }

    /// See [`ShardedOptimizer::gather`].
    pub fn gather(&mut self) -> Result<()> {
        self.comm.with_communicator(|comm| self.inner.gather(comm))
    }
}

impl<S> Deref for OnComm<S> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.inner
    }
}

impl<S> DerefMut for OnComm<S> {
    fn deref_mut(&mut self) -> &mut S {
        &mut self.inner
    }
}

impl<'a, T: Element> From<&'a mut Tensor<T>> for AnyTensor<'a> {
    fn from(tensor: &'a mut Tensor<T>) -> Self {
        ViewMut::from(tensor).into()
    }
}
