//! The all-reduce with residual add and RMSNorm, on cudarc's buffers.

use cudarc::driver::{DevicePtr, DevicePtrMut};

use super::{Comm, NcclError, NcclStatus, NcclType};
use crate::collective::norm::fusions::{Extent, Fusions, own_rows};
use crate::runtime::expect_len;
use crate::{Reduction, Result, raw};
use parameters::Input;
pub use parameters::{Fp8RmsNorm, RmsNorm};

mod parameters;

/// The lengths of a call's tensors.
#[derive(Clone, Copy)]
struct Lengths {
    input: usize,
    output: usize,
    residual: usize,
}

impl Comm {
    /// [`Communicator::all_reduce_rms_norm`](crate::Communicator::all_reduce_rms_norm): all-reduces
    /// `sendbuff`, writes that plus `residual` to `new_residual`, and the RMSNorm of this to
    /// `recvbuff`. `norm` is a `&RmsNorm`, or what its [`fp8`](RmsNorm::fp8) gives. `reduction` may be a
    /// `&ReduceOp`.
    ///
    /// With [experts](RmsNorm::experts), `sendbuff` holds their rows, and `recvbuff` sets the length.
    pub fn all_reduce_rms_norm<'a, T: NcclType>(
        &self,
        sendbuff: &impl DevicePtr<T>,
        recvbuff: &mut impl DevicePtrMut<T>,
        residual: &impl DevicePtr<T>,
        new_residual: &mut impl DevicePtrMut<T>,
        norm: impl Into<Fp8RmsNorm<'a, T>>,
        reduction: impl Into<Reduction>,
    ) -> Result<NcclStatus, NcclError> {
        let norm = norm.into();
        let lens = self.lengths(&norm.base, sendbuff.len(), recvbuff.len())?;
        let (input, _read) = self.stream.read("sendbuff", sendbuff, lens.input)?;
        let (output, _written) = self.stream.write("recvbuff", recvbuff, lens.output)?;
        let (old, _read) = self.stream.read("residual", residual, lens.residual)?;
        let (new, _written) = self.stream.write("new_residual", new_residual, lens.residual)?;
        // SAFETY: all four are lent for their lengths.
        unsafe { self.reduce_and_norm((input, output), (old, new), lens, norm, reduction.into()) }
    }

    /// [`all_reduce_rms_norm`](Self::all_reduce_rms_norm) with each result written over its input.
    pub fn all_reduce_rms_norm_in_place<'a, T: NcclType>(
        &self,
        buff: &mut impl DevicePtrMut<T>,
        residual: &mut impl DevicePtrMut<T>,
        norm: impl Into<Fp8RmsNorm<'a, T>>,
        reduction: impl Into<Reduction>,
    ) -> Result<NcclStatus, NcclError> {
        let norm = norm.into();
        let lens = self.lengths(&norm.base, buff.len(), buff.len())?;
        let (values, _written) = self.stream.write("buff", buff, lens.output)?;
        let (residual, _written) = self.stream.write("residual", residual, lens.residual)?;
        // SAFETY: both are lent for their lengths.
        unsafe {
            self.reduce_and_norm(
                (values, values),
                (residual, residual),
                lens,
                norm,
                reduction.into(),
            )
        }
    }

    /// See [`Queue::load_fusions`](crate::Queue::load_fusions).
    pub fn load_fusions(&self) -> Result<(), NcclError> {
        Ok(self.stream.queue.load_fusions()?)
    }

    /// See [`Communicator::residual_rows`](crate::Communicator::residual_rows).
    pub fn residual_rows(&self, rows: usize) -> std::ops::Range<usize> {
        own_rows(rows, (self.rank(), self.world_size()))
    }

    /// Fails, once, if a call of this handle has come across a [bad expert
    /// index](crate::Error::BadExpertIndex). It never waits, so it speaks only for the calls that have
    /// ended.
    pub fn check_expert_indices(&self) -> Result<(), NcclError> {
        Ok(self.stream.queue.check_indices()?)
    }

    fn lengths<T: NcclType>(
        &self,
        norm: &RmsNorm<'_, T>,
        input: usize,
        output: usize,
    ) -> Result<Lengths> {
        let (fusions, hidden) = (&norm.fusions, norm.weight.len());
        if fusions.are_absent(T::DATA_TYPE) {
            return Ok(Lengths { input, output: input, residual: input });
        }
        let mut extent = Extent::new("sendbuff", input, hidden, T::DATA_TYPE)?;
        if fusions.experts.is_some() {
            extent = Extent::new("recvbuff", output, hidden, T::DATA_TYPE)?;
        }
        let residual = fusions.residual_len(extent, (self.rank(), self.world_size()));
        Ok(Lengths { input, output: extent.len(), residual })
    }

    /// # Safety
    /// The four addresses are lent for their lengths, and the second of each pair for writing.
    unsafe fn reduce_and_norm<T: NcclType>(
        &self,
        values: (u64, u64),
        residual: (u64, u64),
        lens: Lengths,
        Fp8RmsNorm { base, mut codes, mut scales }: Fp8RmsNorm<'_, T>,
        reduction: Reduction,
    ) -> Result<NcclStatus, NcclError> {
        let RmsNorm { weight, bias, epsilon, weight_offset, fusions } = base;
        let (hidden, stream) = (weight.len(), &self.stream);
        bias.map_or(Ok(()), |bias| expect_len("bias", bias.len(), hidden))?;
        let (weight, _read) = weight.lend(stream, "weight", hidden)?;
        let bias = bias.map(|bias| stream.read("bias", bias, hidden)).transpose()?;
        let norm = raw::RmsNorm::new(hidden, weight, epsilon);
        let norm = bias.as_ref().map_or(norm, |&(bias, _)| norm.bias(bias));
        let mut norm = weight_offset.map_or(norm, |offset| norm.weight_offset(offset));

        let mut lent = Vec::new();
        if !fusions.are_absent(T::DATA_TYPE) {
            let extent = Extent::new("recvbuff", lens.output, hidden, T::DATA_TYPE)?;
            // The codes come before the scales.
            let mut outputs = codes.as_mut().into_iter().chain(&mut scales);
            let addresses: Fusions<u64> =
                fusions.try_map(extent, |tensor, input: Option<Input<'_, T>>| {
                    let (address, guard) = match input {
                        Some(input) => input.lend(stream, tensor.name, tensor.len)?,
                        None => outputs.next().expect("`fp8` gave it").lend(
                            stream,
                            tensor.name,
                            tensor.len,
                        )?,
                    };
                    lent.push(guard);
                    Ok(address)
                })?;
            (norm.fusions, norm.expert_rows) = (addresses, lens.input / hidden);
        }
        // SAFETY: the norm's tensors are lent for their lengths, and the caller vouches for the rest.
        self.enqueue(move |comm| unsafe {
            raw::all_reduce_rms_norm(
                comm,
                values,
                residual,
                lens.output,
                T::DATA_TYPE,
                &norm,
                reduction,
            )
        })
    }
}
